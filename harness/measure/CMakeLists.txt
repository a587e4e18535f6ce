isograd_target(measure TORCH SOURCES gpu_utilisation.cpp memory.cpp stopwatch.cpp USES support ${CMAKE_DL_LIBS})
isograd_target(isograd-memory TORCH MODULE SOURCES memory.cpp memory_exports.cpp)
