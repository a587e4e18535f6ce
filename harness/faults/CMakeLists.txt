isograd_target(faults TORCH SOURCES *faults.cpp USES parallel)
isograd_target(isograd-coarse-matmul TORCH MODULE SOURCES coarse_matmul.cpp)
