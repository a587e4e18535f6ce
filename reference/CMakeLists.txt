isograd_target(reference TORCH SOURCES data.cpp layers.cpp model.cpp optimizer.cpp precision.cpp random.cpp weights.cpp USES plan)
