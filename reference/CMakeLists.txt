isograd_target(reference TORCH SOURCES *.cpp USES spec)
