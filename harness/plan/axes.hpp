#pragma once

#include <span>
#include <string>
#include <vector>

namespace isograd {

struct Layout;

/// In the order of the table, which is the default order of ranks, outermost first.
enum class Axis { Pp, Replicate, Shard, Cp, Tp };
using Axes = std::vector<Axis>;

/// What the ranks along an axis divide among them.
enum class Splits {
  Layers,
  Rows,       ///< Of the batch.
  Positions,  ///< Of each row.
  Features,   ///< Of the matrices and embeddings.
};

/// An axis of the mesh. Layout strings, ranks, groups, placements and buckets are all derived from these.
struct AxisSpec {
  Axis axis;
  std::string name;               ///< As in torchtitan.
  std::vector<std::string> keys;  ///< In layout strings: its degree's, and then its options'.
  std::string order_key;          ///< In `order=`. Axes that share one stay together.
  int Layout::* degree;
  Splits splits;
  /// Under ZeRO, ranks that would hold copies of a tensor each keep a flat shard of it instead.
  bool shards_state = false;

  bool splits_tokens() const { return splits == Splits::Rows || splits == Splits::Positions; }
};

std::span<const AxisSpec> axis_table();
inline const AxisSpec& spec_of(Axis axis) { return axis_table()[static_cast<size_t>(axis)]; }

}  // namespace isograd
