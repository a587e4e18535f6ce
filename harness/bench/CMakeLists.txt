isograd_target(bench SOURCES comparisons.cpp device_use.cpp perfetto.cpp power_choice.cpp round.cpp summary.cpp USES manifest plan reports)
