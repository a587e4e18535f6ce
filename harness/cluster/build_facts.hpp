#pragma once

// CMake writes the definitions.

namespace isograd {

extern const char* const version;
/// The launcher of the MPI that the worker is linked against.
extern const char* const built_mpiexec;
/// The interpreter that CMake found, or nothing.
extern const char* const built_python;

}  // namespace isograd
