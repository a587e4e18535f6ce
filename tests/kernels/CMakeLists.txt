add_library(cuda_standin STATIC cuda_standin.cpp)
isograd_common(cuda_standin)
target_compile_options(cuda_standin PRIVATE -fsanitize=alignment -fsanitize-undefined-trap-on-error)

isograd_target(test-kernels TORCH PROGRAM SOURCES kernels_test.cpp USES cuda_standin kernels GTest::gmock_main)
add_test(NAME kernels COMMAND test-kernels)
set_property(TEST kernels PROPERTY ENVIRONMENT OMP_NUM_THREADS=1)
