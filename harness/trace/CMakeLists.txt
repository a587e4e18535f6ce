isograd_target(trace TORCH SOURCES manifest.cpp pieces.cpp safetensors.cpp USES support ZLIB::ZLIB)
