find_package(Python3 REQUIRED COMPONENTS Interpreter)

isograd_target(test-plan PROGRAM
  SOURCES bench/*.cpp judge/inquiry_test.cpp launch/*.cpp plan/*.cpp reports/*.cpp search/*.cpp spec/*.cpp support/*.cpp
  USES workflow GTest::gmock_main)
add_test(NAME plan COMMAND test-plan WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})

# Tests put its folder on LD_LIBRARY_PATH, so it is found as the real one is.
isograd_target(nvml-standin MODULE SOURCES telemetry/nvml_standin.cpp)
set_target_properties(nvml-standin PROPERTIES OUTPUT_NAME nvidia-ml SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/standin)

isograd_target(test-tensors TORCH PROGRAM
  SOURCES judge/checks_test.cpp judge/tolerance_test.cpp measure/*.cpp reference/*_test.cpp trace/*.cpp
  USES judge measure reference trace GTest::gmock_main)
add_test(NAME tensors COMMAND test-tensors)

add_subdirectory(kernels)

# scripts/fuzz links the same targets against libFuzzer.
isograd_target(fuzz_targets TORCH SOURCES fuzz/targets.cpp USES spec trace)
isograd_target(test-fuzz PROGRAM SOURCES fuzz/mutation_test.cpp USES fuzz_targets GTest::gmock_main)
add_test(NAME fuzz COMMAND test-fuzz)
if(ISOGRAD_FUZZER)
  isograd_target(fuzzer PROGRAM SOURCES fuzz/entry.cpp USES fuzz_targets -fsanitize=fuzzer)
else()
  isograd_target(fuzzer SOURCES fuzz/entry.cpp)
endif()

isograd_target(comm_contract TORCH SOURCES comm/contract.cpp USES comm GTest::gmock)
isograd_target(test-mpi TORCH PROGRAM SOURCES comm/mpi_test.cpp USES comm_contract comm_mpi)
foreach(ranks 3 4)
  add_test(NAME mpi-${ranks}-ranks COMMAND ${MPIEXEC_EXECUTABLE} -n ${ranks} $<TARGET_FILE:test-mpi>)
  set_property(TEST mpi-${ranks}-ranks PROPERTY ENVIRONMENT
    OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader
    OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
    OMP_NUM_THREADS=1)
endforeach()

# A LibTorch device, for tests to link or to preload.
add_library(standin-device SHARED device/operators.cpp device/runtime.cpp)
isograd_common(standin-device)
target_link_libraries(standin-device PUBLIC LibTorch::cpu)
set_target_properties(standin-device PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/standin)

# That device's own tests, and our NCCL calls on it, linked against the stand-in and not against NCCL.
isograd_target(test-nccl TORCH PROGRAM
  SOURCES comm/nccl_test.cpp comm/standin/standin.cpp device/device_test.cpp ${PROJECT_SOURCE_DIR}/harness/comm/nccl/*.cpp
  USES comm_contract faults measure standin-device trace GTest::gmock_main $<TARGET_NAME_IF_EXISTS:isograd::cuda_headers>)
if(NOT isograd_has_cuda)
  target_include_directories(test-nccl SYSTEM PRIVATE comm/standin/declarations)
endif()
add_test(NAME nccl COMMAND test-nccl)
set_property(TEST tensors nccl PROPERTY ENVIRONMENT OMP_NUM_THREADS=1 STANDIN_DEVICES=8)

isograd_target(dump-reference TORCH PROGRAM SOURCES reference/dump_reference.cpp USES reference trace)

file(GLOB_RECURSE python_tests CONFIGURE_DEPENDS test_*.py)
foreach(file ${python_tests})
  cmake_path(GET file STEM name)
  string(REPLACE test_ "" name ${name})
  add_test(NAME ${name} COMMAND ${Python3_EXECUTABLE} -B -m pytest -q -p no:cacheprovider ${file})
  set_property(TEST ${name} PROPERTY ENVIRONMENT ISOGRAD_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ISOGRAD_CMAKE=${CMAKE_COMMAND})
endforeach()
# Two tests run at once. The first of these keeps two cores busy by itself, and the second judges who has a core.
set_property(TEST scripts watch PROPERTY RUN_SERIAL ON)
