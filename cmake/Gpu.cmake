# Resolves ISOGRAD_CUDA (AUTO, ON or OFF) to isograd_has_cuda, and defines isograd::cuda_headers and isograd::cuda.

set(isograd_has_cuda OFF)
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
