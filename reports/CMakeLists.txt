isograd_target(reports SOURCES report_file.cpp result.cpp terminal.cpp views.cpp USES support)
