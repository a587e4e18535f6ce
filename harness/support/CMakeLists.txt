isograd_target(support SOURCES files.cpp json.cpp system.cpp table.cpp text.cpp)
