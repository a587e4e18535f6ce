#pragma once

#include <ATen/ATen.h>

#include "harness/plan/workload.hpp"

namespace isograd::reference {

/// The first values of `part` of a block of a parameter, flattened: fp32, on the CPU, and the same in every precision.
/// They come from the seed, or from just those bytes of the checkpoint.
at::Tensor initial_values(const Workload& workload, const ParameterSpec& spec, const Box& box, Range part);

}  // namespace isograd::reference
