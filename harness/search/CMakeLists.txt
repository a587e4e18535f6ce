isograd_target(search SOURCES *.cpp USES reports spec)
