# Finds the system's packages, and names all that are missing at once.

set(_missing "")
macro(isograd_need name debian fedora)
  find_package(${name} ${ARGN} QUIET)
  if(NOT ${name}_FOUND)
    list(APPEND _missing ${name})
    string(APPEND _debian " ${debian}")
    string(APPEND _fedora " ${fedora}")
  endif()
endmacro()

set(MPI_CXX_SKIP_MPICXX ON)
isograd_need(MPI libopenmpi-dev openmpi-devel COMPONENTS CXX)
isograd_need(nlohmann_json nlohmann-json3-dev json-devel 3.11)
isograd_need(CLI11 libcli11-dev cli11-devel 2.1)
isograd_need(fmt libfmt-dev fmt-devel 9 CONFIG)
isograd_need(ZLIB zlib1g-dev zlib-devel)
if(ISOGRAD_TESTS)
  isograd_need(GTest "libgtest-dev libgmock-dev" "gtest-devel gmock-devel" CONFIG)
endif()
if(_missing)
  list(JOIN _missing ", " _names)
  message(FATAL_ERROR "isograd needs ${_names}. Load a module that has them, or install:\n"
                      "  Debian, Ubuntu: apt-get install${_debian}\n  Fedora, RHEL: dnf install${_fedora}")
endif()

find_package(Threads REQUIRED)
# glibc has iconv itself, but where GNU libiconv is installed, its header is the one that the compiler finds.
find_library(iconv_library iconv)
# Without it, `bench --collectives` says that it is missing.
find_package(benchmark QUIET)
# Only the pytorch engine and `verify` need it, and only when they run.
find_package(Python3 QUIET COMPONENTS Interpreter)
