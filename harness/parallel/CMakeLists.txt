isograd_target(parallel TORCH
  SOURCES context.cpp engine.cpp gradient_store.cpp layer_ops.cpp parameter_store.cpp pipeline.cpp segments.cpp
          sharded_optimizer.cpp tensor_parallel.cpp
  USES comm kernels plan reference)
