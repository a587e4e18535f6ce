isograd_target(telemetry SOURCES idleness.cpp launchers.cpp nvml.cpp processes.cpp rapl.cpp sampler.cpp USES reports ${CMAKE_DL_LIBS})
