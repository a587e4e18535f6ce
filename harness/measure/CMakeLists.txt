isograd_target(measure TORCH SOURCES memory.cpp stopwatch.cpp timeline.cpp USES support)
isograd_target(isograd-memory TORCH MODULE SOURCES memory.cpp memory_exports.cpp)
