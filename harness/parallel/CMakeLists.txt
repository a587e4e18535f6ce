isograd_target(parallel TORCH SOURCES *.cpp USES comm kernels reference)
