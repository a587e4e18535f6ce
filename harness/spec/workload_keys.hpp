#pragma once

#include "harness/plan/workload.hpp"
#include "harness/spec/key_reader.hpp"

namespace isograd {

const Strings& workload_keys();

/// The batch defaults to the model's, or to `least_rows` if that is more. Throws UsageError.
Workload read_workload(KeyReader& keys, int64_t least_rows);

/// Whether the value of "data" names no file.
bool is_synthetic(const std::string& data);

}  // namespace isograd
