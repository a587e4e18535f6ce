# Resolves ISOGRAD_CUDA (AUTO, ON or OFF) to isograd_has_cuda, and defines isograd::cuda_headers and isograd::cuda.
# With isograd_has_nvcc, the CUDA language is enabled too.

option(ISOGRAD_CUDA_KERNELS "In a CUDA build, compile the fused kernels, which needs nvcc" ON)

set(isograd_has_cuda OFF)
set(isograd_has_nvcc OFF)
if(NOT ISOGRAD_CUDA OR (ISOGRAD_CUDA STREQUAL "AUTO" AND NOT TARGET LibTorch::cuda))
  return()
endif()

# The libraries must be the ones that LibTorch loads, so look beside it first: conda's layout, then pip's.
file(GLOB _beside ${LibTorch_PREFIX}/targets/* ${LibTorch_PREFIX}/../nvidia/cu1[0-9] ${LibTorch_PREFIX}/../nvidia/cuda_runtime
     ${LibTorch_PREFIX}/../nvidia/nccl)
set(_roots ${LibTorch_PREFIX} ${_beside} ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{NCCL_ROOT} /usr/local/cuda)
find_path(ISOGRAD_CUDA_INCLUDE_DIR crt/host_defines.h HINTS ${_roots} PATH_SUFFIXES include)
find_path(ISOGRAD_NCCL_INCLUDE_DIR nccl.h HINTS ${_roots} PATH_SUFFIXES include)
find_library(ISOGRAD_CUDART NAMES cudart libcudart.so.13 libcudart.so.12 NAMES_PER_DIR HINTS ${_roots} PATH_SUFFIXES lib lib64)
find_library(ISOGRAD_NCCL NAMES nccl libnccl.so.2 NAMES_PER_DIR HINTS ${_roots} PATH_SUFFIXES lib lib64)

set(_missing "")
foreach(_part LibTorch_torch_cuda ISOGRAD_CUDA_INCLUDE_DIR ISOGRAD_NCCL_INCLUDE_DIR ISOGRAD_CUDART ISOGRAD_NCCL)
  if(NOT ${_part})
    list(APPEND _missing ${_part})
  endif()
endforeach()
if(_missing)
  # Also under AUTO: with a CUDA LibTorch, a quiet CPU build would test the wrong devices.
  message(FATAL_ERROR "A CUDA build needs a CUDA LibTorch, the CUDA toolkit's headers and NCCL. Not found: ${_missing}. "
                      "Set those or CUDAToolkit_ROOT, or pass -DISOGRAD_CUDA=OFF for a CPU build.")
endif()

set(isograd_has_cuda ON)
add_library(isograd::cuda_headers INTERFACE IMPORTED)
target_include_directories(isograd::cuda_headers INTERFACE ${ISOGRAD_NCCL_INCLUDE_DIR} ${ISOGRAD_CUDA_INCLUDE_DIR})
add_library(isograd::cuda INTERFACE IMPORTED)
target_link_libraries(isograd::cuda INTERFACE isograd::cuda_headers LibTorch::cuda ${ISOGRAD_NCCL} ${ISOGRAD_CUDART})

if(NOT ISOGRAD_CUDA_KERNELS)
  return()
endif()
set(_without "Or pass -DISOGRAD_CUDA_KERNELS=OFF, and run with --set kernels=plain.")
if(NOT CMAKE_CUDA_COMPILER)
  find_program(ISOGRAD_NVCC NAMES $ENV{CUDACXX} nvcc HINTS ${_roots} PATH_SUFFIXES bin)
  if(NOT ISOGRAD_NVCC)
    message(FATAL_ERROR "The CUDA kernels need nvcc, which was not found. Set CUDAToolkit_ROOT or CMAKE_CUDA_COMPILER. ${_without}")
  endif()
  set(CMAKE_CUDA_COMPILER ${ISOGRAD_NVCC})
endif()
if(NOT CMAKE_CUDA_HOST_COMPILER AND NOT DEFINED ENV{CUDAHOSTCXX})
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
endif()
# A login node has no GPU to ask, and a driver that is older than nvcc cannot compile its PTX.
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES all-major CACHE STRING "The GPUs to compile the kernels for")
endif()
string(APPEND CMAKE_CUDA_FLAGS_INIT " -Wno-deprecated-gpu-targets")
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
# Debian 12's CMake, 3.25.1, does not know nvcc's flag for it.
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
# The kernels are started through the runtime that LibTorch loads, not through a copy of nvcc's.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)

file(REAL_PATH ${ISOGRAD_CUDART} _runtime)
string(REGEX MATCH "^[0-9]+" _nvcc_major ${CMAKE_CUDA_COMPILER_VERSION})
if(_runtime MATCHES "\\.so\\.([0-9]+)" AND NOT CMAKE_MATCH_1 EQUAL _nvcc_major)
  message(FATAL_ERROR "${CMAKE_CUDA_COMPILER} is of CUDA ${_nvcc_major}, but LibTorch runs on CUDA ${CMAKE_MATCH_1} (${_runtime}). "
                      "In a new build folder, set CMAKE_CUDA_COMPILER to an nvcc of CUDA ${CMAKE_MATCH_1}. ${_without}")
endif()
set(isograd_has_nvcc ON)
