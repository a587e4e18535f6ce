#pragma once

#include "harness/spec/case.hpp"
#include "reports/model/tune_result.hpp"

namespace isograd {

/// The case's layout and batch in the words of torchtitan, Megatron-LM and DeepSpeed, with what each does otherwise.
std::vector<FrameworkFlags> framework_flags(const Case& c);

}  // namespace isograd
