#pragma once

#include <array>
#include <string>
#include <vector>

#include "harness/plan/layout.hpp"

namespace isograd {

enum class Axis { Pp, Replicate, Shard, Tp };

constexpr std::array<Axis, 4> all_axes = {Axis::Pp, Axis::Replicate, Axis::Shard, Axis::Tp};

/// "pp", "dp_replicate", "dp_shard" or "tp", as in torchtitan.
const char* axis_name(Axis axis);

/// Ranks that communicate, in ascending order. Traffic is counted under the name.
struct Group {
  std::string name;
  std::vector<int> ranks;

  int size() const { return static_cast<int>(ranks.size()); }
};

/// Places the ranks of a layout on four axes. Within dp, the shards of one replica are neighbours.
class Mesh {
 public:
  explicit Mesh(const Layout& layout);

  int size(Axis axis) const { return sizes_.at(static_cast<size_t>(axis)); }
  int index(int rank, Axis axis) const { return rank / stride(axis) % size(axis); }
  /// Which part of the global batch the rank reads.
  int dp_index(int rank) const { return index(rank, Axis::Replicate) * size(Axis::Shard) + index(rank, Axis::Shard); }
  /// The rank at `position` along `axis`, and level with `rank` along the others.
  int moved(int rank, Axis axis, int position) const { return rank + (position - index(rank, axis)) * stride(axis); }
  /// The ranks that differ from `rank` along these axes only. The name joins the axes' with "+".
  Group group(int rank, const std::vector<Axis>& axes) const;

 private:
  int stride(Axis axis) const { return strides_.at(static_cast<size_t>(axis)); }

  std::array<int, 4> sizes_;
  std::array<int, 4> strides_{};
};

}  // namespace isograd
