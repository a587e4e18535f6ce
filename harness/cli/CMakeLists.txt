isograd_target(isograd PROGRAM
  SOURCES bench.cpp doctor.cpp main.cpp options.cpp output.cpp plan.cpp plan_drawings.cpp reports.cpp run.cpp
  selection.cpp selftest.cpp traces.cpp verify.cpp watch.cpp
  USES launch CLI11::CLI11)
