# Every target gets the same flags, so that it can reuse one of two precompiled headers.

# PyTorch's wheels carry the headers of another fmt than the one that we link, so ours must be found first.
find_path(fmt_headers fmt/format.h HINTS ${fmt_DIR}/../../../include REQUIRED)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/generated/include)
file(CREATE_LINK ${fmt_headers}/fmt ${PROJECT_BINARY_DIR}/generated/include/fmt SYMBOLIC)

function(isograd_common target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(${target} SYSTEM BEFORE PRIVATE ${PROJECT_BINARY_DIR}/generated/include)
  target_compile_options(${target} PRIVATE -pthread -Wall -Wextra)
  # GCC 15 raises this falsely inside std::vector.
  target_compile_options(${target} PRIVATE -Wno-free-nonheap-object)
  # And this where it takes a source that is included in a unit for a header.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  target_compile_definitions(${target} PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
  target_link_libraries(${target} PRIVATE fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
endfunction()

file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/empty.cpp CONTENT "")
foreach(kind light torch)
  add_library(pch_${kind} OBJECT ${PROJECT_BINARY_DIR}/generated/empty.cpp)
  isograd_common(pch_${kind})
  target_precompile_headers(pch_${kind} PRIVATE <fmt/format.h> <nlohmann/json.hpp> <algorithm> <chrono> <filesystem> <set>)
endforeach()
target_link_libraries(pch_torch PRIVATE LibTorch::cpu)
target_precompile_headers(pch_torch PRIVATE <ATen/ATen.h>)

# No two builds give the same precompiled header, so ccache would share nothing between them. With CCACHE_PCH_EXTSUM it
# goes by this instead. The headers in them are all other projects'.
foreach(kind light torch)
  get_target_property(headers pch_${kind} PRECOMPILE_HEADERS)
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/CMakeFiles/pch_${kind}.dir/cmake_pch.hxx.gch.sum
       CONTENT "${headers} ${LibTorch_INCLUDE_DIR} ${LibTorch_VERSION} ${nlohmann_json_DIR} ${nlohmann_json_VERSION} ${fmt_VERSION}")
endforeach()

# isograd_target(NAME [TORCH] [PROGRAM | MODULE] SOURCES ... USES ...): a static library unless said otherwise.
# A source may be a pattern.
function(isograd_target name)
  cmake_parse_arguments(ARG "TORCH;PROGRAM;MODULE" "" "SOURCES;USES" ${ARGN})
  file(GLOB ARG_SOURCES CONFIGURE_DEPENDS ${ARG_SOURCES})
  if(ARG_PROGRAM)
    add_executable(${name} ${ARG_SOURCES})
  elseif(ARG_MODULE)
    add_library(${name} MODULE ${ARG_SOURCES})
  else()
    add_library(${name} STATIC ${ARG_SOURCES})
  endif()
  isograd_common(${name})
  # Each folder is compiled as one unit, since most of a file's time goes to templates that its neighbours use too. So
  # no two files of a folder may give a local name to different things.
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP UNITY_BUILD_RELOCATABLE ON)
  foreach(source ${ARG_SOURCES})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    if(NOT folder STREQUAL generated)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
    endif()
  endforeach()
  target_link_libraries(${name} PUBLIC ${ARG_USES})
  if(ARG_TORCH)
    target_link_libraries(${name} PUBLIC LibTorch::cpu)
  endif()
  # A module is position-independent code, which the precompiled headers are not.
  if(ARG_TORCH AND NOT ARG_MODULE)
    target_precompile_headers(${name} REUSE_FROM pch_torch)
  elseif(NOT ARG_MODULE)
    target_precompile_headers(${name} REUSE_FROM pch_light)
  endif()
endfunction()
