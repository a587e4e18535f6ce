#include "harness/plan/mesh.hpp"

#include <algorithm>

#include "harness/support/text.hpp"

namespace isograd {

Mesh::Mesh(const Layout& layout) : strides_(axis_table().size(), 1) {
  for (const AxisSpec& spec : axis_table()) {
    carved_.push_back(layout.carved(spec.axis));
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

Group Mesh::expert_group(int rank) const {
  Group group{expert_key, {rank}};
  for (const Axis axis : axes_) {
    const int first = index_among_same_experts(rank, axis) * carved(axis);
    for (const int member : std::exchange(group.ranks, {})) {
      for (int i = 0; i < carved(axis); ++i) group.ranks.push_back(moved(member, axis, first + i));
    }
  }
  std::ranges::sort(group.ranks);
  return group;
}

Group Mesh::with_same_experts(int rank, const Axes& axes) const {
  Group same = group(rank, axes);
  const auto has_others = [&](int member) {
    return std::ranges::any_of(
        axes, [&](Axis axis) { return (index(member, axis) - index(rank, axis)) % carved(axis) != 0; });
  };
  if (std::erase_if(same.ranks, has_others) > 0) same.name += fmt::format("-{}", expert_key);
  return same;
}

}  // namespace isograd
