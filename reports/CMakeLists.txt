isograd_target(reports SOURCES bench_terminal.cpp report_file.cpp result.cpp terminal.cpp views.cpp USES support)
