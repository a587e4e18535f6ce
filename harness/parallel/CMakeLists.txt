# Apart, since its flags differ from the precompiled headers'.
add_library(cpu_loops STATIC cpu_loops.cpp)
isograd_common(cpu_loops)
target_compile_options(cpu_loops PRIVATE -O3 -fopenmp-simd -fno-trapping-math)

isograd_target(parallel TORCH
  SOURCES context.cpp engine.cpp gradient_store.cpp layer_ops.cpp llama_ops.cpp parameter_store.cpp pipeline.cpp
          segments.cpp sharded_optimizer.cpp tensor_parallel.cpp
  USES comm cpu_loops plan reference)
