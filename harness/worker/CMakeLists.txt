isograd_target(isograd-worker TORCH PROGRAM
  SOURCES export.cpp main.cpp meter.cpp rank.cpp state_files.cpp
  USES comm_gpu comm_mpi faults measure parallel protocol trace)
