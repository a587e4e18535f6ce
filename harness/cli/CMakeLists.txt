isograd_target(isograd PROGRAM SOURCES *.cpp USES workflow CLI11::CLI11)
