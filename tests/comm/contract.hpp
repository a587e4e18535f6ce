#pragma once

#include "harness/comm/communicator.hpp"

namespace isograd {

/// What every backend must do. All ranks of `world` call it together, and failures go to GoogleTest.
void expect_communicator_contract(Communicator& world, at::Device device = at::kCPU);

}  // namespace isograd
