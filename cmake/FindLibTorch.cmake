# Finds LibTorch, either on CMAKE_PREFIX_PATH or inside the PyTorch of a Python interpreter. PyTorch's own
# TorchConfig.cmake is not used, since in CUDA builds it always needs nvcc and the whole toolkit.
#
# Defines LibTorch::cpu, LibTorch_VERSION and, for a CUDA build of it, LibTorch::cuda.

# A folder that the user names comes first, then the interpreter's PyTorch, and only then the system's folders.
if(NOT ISOGRAD_TORCH_OF_PYTHON)
  find_path(LibTorch_INCLUDE_DIR ATen/ATen.h NO_CMAKE_SYSTEM_PATH NO_SYSTEM_ENVIRONMENT_PATH)
endif()
find_package(Python3 QUIET COMPONENTS Interpreter)
if(NOT LibTorch_INCLUDE_DIR AND Python3_FOUND)
  execute_process(
    COMMAND ${Python3_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE _package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(EXISTS "${_package}/include/ATen/ATen.h")
    # In conda's PyTorch this is a link into the environment, where the libraries are.
    file(REAL_PATH "${_package}/include/ATen" _aten)
    cmake_path(GET _aten PARENT_PATH _include)
    find_path(LibTorch_INCLUDE_DIR ATen/ATen.h PATHS ${_include} NO_DEFAULT_PATH)
  endif()
endif()
find_path(LibTorch_INCLUDE_DIR ATen/ATen.h)

if(LibTorch_INCLUDE_DIR)
  cmake_path(GET LibTorch_INCLUDE_DIR PARENT_PATH LibTorch_PREFIX)
  foreach(_library c10 torch_cpu c10_cuda torch_cuda)
    find_library(LibTorch_${_library} ${_library} PATHS ${LibTorch_PREFIX}/lib NO_DEFAULT_PATH)
  endforeach()
  foreach(_header torch/headeronly/version.h torch/csrc/api/include/torch/version.h)
    if(NOT LibTorch_VERSION AND EXISTS ${LibTorch_INCLUDE_DIR}/${_header})
      file(STRINGS ${LibTorch_INCLUDE_DIR}/${_header} _lines REGEX "#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
      string(REGEX MATCHALL "[0-9]+" _numbers "${_lines}")
      list(JOIN _numbers . LibTorch_VERSION)
    endif()
  endforeach()
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(
  LibTorch
  REQUIRED_VARS LibTorch_torch_cpu LibTorch_c10 LibTorch_INCLUDE_DIR
  VERSION_VAR LibTorch_VERSION
  REASON_FAILURE_MESSAGE "Pass -DCMAKE_PREFIX_PATH=<libtorch folder> or -DPython3_EXECUTABLE=<a Python that has torch>.")

if(LibTorch_FOUND)
  add_library(LibTorch::cpu INTERFACE IMPORTED)
  target_include_directories(LibTorch::cpu INTERFACE ${LibTorch_INCLUDE_DIR} ${LibTorch_INCLUDE_DIR}/torch/csrc/api/include)
  target_link_libraries(LibTorch::cpu INTERFACE ${LibTorch_torch_cpu} ${LibTorch_c10})
  # LibTorch's own dependencies, such as the GPU driver, need not exist where it is linked.
  target_link_options(LibTorch::cpu INTERFACE LINKER:--allow-shlib-undefined)
  if(LibTorch_torch_cuda)
    add_library(LibTorch::cuda INTERFACE IMPORTED)
    # No symbol refers to libtorch_cuda. If the linker dropped it, CUDA would look absent.
    target_link_libraries(LibTorch::cuda INTERFACE -Wl,--push-state,--no-as-needed ${LibTorch_torch_cuda} -Wl,--pop-state
                                                   ${LibTorch_c10_cuda})
  endif()
endif()
