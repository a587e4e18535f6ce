#include "harness/plan/mesh.hpp"

#include <algorithm>

#include "harness/support/text.hpp"

namespace isograd {

Mesh::Mesh(const Layout& layout) : strides_(axis_table().size(), 1) {
  for (const AxisSpec& spec : axis_table()) {
    if (sizes_.emplace_back(layout.degree(spec.axis)) > 1) axes_.push_back(spec.axis);
  }
  int stride = layout.world_size();
  for (const Axis axis : layout.order.empty() ? axes_ : layout.order)
    strides_.at(static_cast<size_t>(axis)) = stride /= size(axis);
}

Axes Mesh::axes_but(Splits what) const {
  Axes others = axes_;
  std::erase_if(others, [&](Axis axis) { return spec_of(axis).splits == what; });
  return others;
}

int Mesh::part(int rank, Splits what) const {
  int number = 0;
  for (const Axis axis : axes_) {
    if (spec_of(axis).splits == what) number = number * size(axis) + index(rank, axis);
  }
  return number;
}

std::vector<int> Mesh::grid(int rank, const Axes& axes) const {
  std::vector<int> ranks = {rank};
  for (const Axis axis : axes) {
    for (const int member : std::exchange(ranks, {})) {
      for (int position = 0; position < size(axis); ++position) ranks.push_back(moved(member, axis, position));
    }
  }
  return ranks;
}

Group Mesh::group(int rank, const Axes& axes) const {
  Strings names;
  for (const Axis axis : axes) {
    if (size(axis) > 1) names.push_back(spec_of(axis).name);
  }
  Group group{names.empty() ? "self" : join(names, "+"), grid(rank, axes)};
  std::ranges::sort(group.ranks);
  return group;
}

}  // namespace isograd
