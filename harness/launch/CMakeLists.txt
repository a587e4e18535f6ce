isograd_target(launch SOURCES *.cpp USES cluster)
