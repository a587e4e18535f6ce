isograd_target(manifest SOURCES manifest.cpp USES support)
isograd_target(trace TORCH SOURCES pieces.cpp safetensors.cpp sketch.cpp USES manifest ZLIB::ZLIB)
