isograd_target(reference TORCH
  SOURCES chunked_attention.cpp data.cpp layers.cpp model.cpp optimizer.cpp precision.cpp random.cpp store.cpp training.cpp
          walk.cpp weights.cpp
  USES plan)
