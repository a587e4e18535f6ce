isograd_target(bench SOURCES *.cpp USES manifest reports spec)
