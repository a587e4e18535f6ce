#pragma once

#include <array>
#include <string>
#include <vector>

#include "harness/plan/layout.hpp"

namespace isograd {

/// Ranks that communicate, in ascending order. Traffic is counted under the name.
struct Group {
  std::string name;
  std::vector<int> ranks;

  int size() const { return static_cast<int>(ranks.size()); }
};

/// Places the ranks of a layout on its axes.
class Mesh {
 public:
  explicit Mesh(const Layout& layout);

  /// Those with more than one rank, in the table's order.
  const Axes& axes() const { return axes_; }
  /// Those of them that split something else.
  Axes axes_but(Splits what) const;

  int size(Axis axis) const { return sizes_.at(static_cast<size_t>(axis)); }
  int index(int rank, Axis axis) const { return rank / stride(axis) % size(axis); }
  /// Which of the Layout::parts() the rank has.
  int part(int rank, Splits what) const;
  /// The rank at `position` along `axis`, and level with `rank` along the others.
  int moved(int rank, Axis axis, int position) const { return rank + (position - index(rank, axis)) * stride(axis); }

  /// The ranks that differ from `rank` along these axes only, with the last axis innermost.
  std::vector<int> grid(int rank, const Axes& axes) const;
  /// The same ranks. The name joins the axes' with "+".
  Group group(int rank, const Axes& axes) const;
  /// The ranks that divide each layer's experts among them, in the experts' order.
  Group expert_group(int rank) const;
  /// Those of `group(rank, axes)` that have the rank's experts.
  Group with_same_experts(int rank, const Axes& axes) const;
  /// The rank's position along an axis, among the ranks that have its experts.
  int index_among_same_experts(int rank, Axis axis) const { return index(rank, axis) / carved(axis); }

 private:
  int stride(Axis axis) const { return strides_.at(static_cast<size_t>(axis)); }
  int carved(Axis axis) const { return carved_.at(static_cast<size_t>(axis)); }

  Axes axes_;
  std::vector<int> carved_;
  std::vector<int> sizes_;
  std::vector<int> strides_;
};

}  // namespace isograd
