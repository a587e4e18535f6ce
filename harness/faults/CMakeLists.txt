isograd_target(faults TORCH SOURCES comm_faults.cpp faults.cpp plan_faults.cpp policy_faults.cpp USES parallel)
isograd_target(isograd-coarse-matmul TORCH MODULE SOURCES coarse_matmul.cpp)
