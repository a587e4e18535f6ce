# Apart, since its flags differ from the precompiled headers'.
add_library(cpu_loops STATIC cpu/attention.cpp cpu/loops.cpp)
isograd_common(cpu_loops)
target_compile_options(cpu_loops PRIVATE -O3 -fopenmp-simd -fno-trapping-math -fno-math-errno -ffp-contract=fast)

isograd_target(kernels TORCH SOURCES check.cpp cpu/kernels.cpp cpu/onednn.cpp fused.cpp plain.cpp USES cpu_loops reference)

if(isograd_has_nvcc)
  add_library(cuda_loops STATIC cuda/launch.cu)
  target_include_directories(cuda_loops PRIVATE ${PROJECT_SOURCE_DIR})
  # The flag lets a kernel call the constexpr hash.
  target_compile_options(cuda_loops PRIVATE --expt-relaxed-constexpr)
  target_link_libraries(cuda_loops PRIVATE ${ISOGRAD_CUDART})
  target_sources(kernels PRIVATE cuda/kernels.cpp)
  target_link_libraries(kernels PRIVATE cuda_loops isograd::cuda)
else()
  target_sources(kernels PRIVATE cuda/absent.cpp)
endif()
