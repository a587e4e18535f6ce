isograd_target(collectives_absent TORCH SOURCES collectives_absent.cpp USES comm spec)
isograd_target(trial TORCH SOURCES trial.cpp USES comm measure plan)
if(benchmark_FOUND)
  isograd_target(collectives TORCH SOURCES collectives.cpp USES faults trial benchmark::benchmark)
else()
  add_library(collectives ALIAS collectives_absent)
endif()
isograd_target(meter TORCH SOURCES meter.cpp USES comm measure plan protocol)
isograd_target(isograd-worker TORCH PROGRAM
  SOURCES export.cpp main.cpp peak.cpp rank.cpp state_files.cpp triage.cpp
  USES collectives comm_gpu comm_mpi faults meter parallel trace trial)
