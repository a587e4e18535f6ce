# The suites are compiled in, so that their names work wherever the program is. Those in folders of their own need
# the checkout's scripts.
file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.json repro/*.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
set(entries "")
foreach(file ${files})
  file(READ ${file} text)
  string(REGEX REPLACE "\\.json$" "" name ${file})
  string(APPEND entries "      {\"${name}\", R\"suite(${text})suite\"},\n")
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/builtin_suites.cpp @ONLY CONTENT [[
#include "harness/spec/suite.hpp"

const std::vector<isograd::BuiltinSuite>& isograd::builtin_suites() {
  static const std::vector<BuiltinSuite> suites = {
@entries@  };
  return suites;
}
]])
