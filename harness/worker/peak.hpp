#pragma once

#include <ATen/ATen.h>

#include "harness/plan/workload.hpp"

namespace isograd {

/// The best FLOPs a second that the device's matrix products reach in this precision, over several shapes.
double measure_peak_flops(at::Device device, Precision precision);

}  // namespace isograd
