isograd_target(isograd PROGRAM SOURCES doctor.cpp main.cpp output.cpp plan.cpp plan_drawings.cpp run.cpp selection.cpp traces.cpp verify.cpp USES launch CLI11::CLI11)
