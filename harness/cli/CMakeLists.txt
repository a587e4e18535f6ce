isograd_target(isograd PROGRAM SOURCES bench.cpp doctor.cpp main.cpp output.cpp plan.cpp plan_drawings.cpp run.cpp selection.cpp traces.cpp verify.cpp watch.cpp USES launch CLI11::CLI11)
