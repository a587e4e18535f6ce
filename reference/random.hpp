#pragma once

#include <ATen/ATen.h>

#include <string>

#include "harness/plan/model.hpp"
#include "harness/support/hash.hpp"

// Every random number is a function of (seed, name, global index), made with integer arithmetic. A rank can so build
// its shard without the rest, and every layout and device sees the same numbers.

namespace isograd::reference {

class RandomStream {
 public:
  RandomStream(uint64_t seed, std::string_view name) : key_(scramble(scramble(seed) ^ hash_text(name))) {}

  uint64_t bits(int64_t index) const {
    return scramble(key_ + (static_cast<uint64_t>(index) + 1) * 0x9e3779b97f4a7c15ULL);
  }
  int64_t below(int64_t index, int64_t bound) const {
    return static_cast<int64_t>(bits(index) % static_cast<uint64_t>(bound));
  }
  /// In [0, 1), with 24 bits.
  float uniform(int64_t index) const { return static_cast<float>(bits(index) >> 40U) * 0x1p-24F; }

 private:
  uint64_t key_;
};

/// The first values of `part` of a block of a parameter, flattened: fp32, on the CPU, and the same in every precision.
at::Tensor initial_values(const ParameterSpec& spec, uint64_t seed, const Box& box, Range part);

/// A block of one dropout site's mask, which is [batch × seq_len, width] as a whole.
struct MaskBlock {
  std::string site;
  int step;
  Range tokens;
  Range columns;
  int64_t width;
};

/// True where a value is kept. On the CPU.
at::Tensor dropout_mask(uint64_t seed, double rate, const MaskBlock& block);

}  // namespace isograd::reference
