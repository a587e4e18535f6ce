isograd_target(isograd PROGRAM SOURCES doctor.cpp main.cpp plan.cpp plan_drawings.cpp run.cpp selection.cpp USES launch CLI11::CLI11)
