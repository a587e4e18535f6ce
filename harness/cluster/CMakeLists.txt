file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/build_facts.cpp @ONLY CONTENT [[
#include "harness/cluster/build_facts.hpp"

const char* const isograd::version = "@PROJECT_VERSION@";
const char* const isograd::built_mpiexec = R"path(@MPIEXEC_EXECUTABLE@)path";
const char* const isograd::built_python = R"path(@Python3_EXECUTABLE@)path";
]])
isograd_target(cluster SOURCES *.cpp ${PROJECT_BINARY_DIR}/generated/build_facts.cpp USES protocol spec telemetry)
