#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace isograd {

/// Rotary position embedding, with the scalings of Hugging Face's `rope_scaling`.
struct RopeSettings {
  double theta = 10000;
  std::string scaling = "default";  ///< Or "linear", "dynamic", "llama3" or "yarn".
  double factor = 1;
  double trained_positions = 0;  ///< The context before scaling.
  /// A pair that turns fewer times than `slow_turns` over that context is slowed by `factor`. One that turns more than
  /// `fast_turns` is left alone, and those between are blended.
  double slow_turns = 0;
  double fast_turns = 0;
  bool whole_pairs = true;  ///< YaRN's blend starts and ends at a whole pair.
  double gain = 1;          ///< Multiplies cos and sin.

  /// Radians a position, for each pair of a head's features.
  std::vector<double> frequencies(int64_t head_dim, int64_t seq_len) const;
};

}  // namespace isograd
