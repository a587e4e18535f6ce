isograd_target(plan SOURCES *.cpp USES support)
