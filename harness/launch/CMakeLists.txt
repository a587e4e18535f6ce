file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/build_facts.cpp @ONLY CONTENT [[
#include "harness/launch/build_facts.hpp"

const char* const isograd::version = "@PROJECT_VERSION@";
const char* const isograd::built_mpiexec = R"path(@MPIEXEC_EXECUTABLE@)path";
const char* const isograd::built_python = R"path(@Python3_EXECUTABLE@)path";
]])
isograd_target(launch
  SOURCES allocation.cpp bencher.cpp host.cpp hosts.cpp job_launch.cpp judge_client.cpp keeper.cpp launch.cpp launcher.cpp
          machine.cpp network.cpp postmortem.cpp power_limits.cpp process.cpp python.cpp runner.cpp survey.cpp transport.cpp
          variables.cpp verifier.cpp
          ${PROJECT_BINARY_DIR}/generated/build_facts.cpp
  USES bench plan protocol report_formats telemetry)
