isograd_target(support SOURCES files.cpp json.cpp statistics.cpp system.cpp table.cpp text.cpp)
