isograd_target(support SOURCES cgroup.cpp files.cpp json.cpp safetensors.cpp statistics.cpp system.cpp table.cpp text.cpp
  USES ZLIB::ZLIB)
