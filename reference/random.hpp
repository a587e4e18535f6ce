#pragma once

#include <ATen/ATen.h>

#include <string>

#include "harness/plan/model.hpp"
#include "harness/support/hash.hpp"

// Every random number is a function of (seed, name, global index), made with integer arithmetic. A rank can so build
// its shard without the rest, and every layout and device sees the same numbers.

namespace isograd::reference {

/// A block of one dropout site's mask, which is [batch × seq_len, width] as a whole.
struct MaskBlock {
  std::string site;
  int step;
  Range tokens;
  Range columns;
  int64_t width;
};

/// An element's draw is at its index in the whole mask.
RandomStream dropout_stream(uint64_t seed, const MaskBlock& block);

/// True where a value is kept. On the CPU.
at::Tensor dropout_mask(uint64_t seed, double rate, const MaskBlock& block);

}  // namespace isograd::reference
