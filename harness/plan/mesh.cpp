#include "harness/plan/mesh.hpp"

#include <algorithm>

#include "harness/support/text.hpp"

namespace isograd {

const char* axis_name(Axis axis) {
  constexpr std::array names = {"pp", "dp_replicate", "dp_shard", "tp"};
  return names.at(static_cast<size_t>(axis));
}

Mesh::Mesh(const Layout& layout) : sizes_{layout.pp, layout.replicate, layout.shard, layout.tp} {
  int stride = layout.world_size();
  const auto place = [&](Axis axis) {
    stride /= size(axis);
    strides_.at(static_cast<size_t>(axis)) = stride;
  };
  for (const OrderAxis axis : layout.order) {
    if (axis == OrderAxis::Dp) {
      place(Axis::Replicate);
      place(Axis::Shard);
    } else {
      place(axis == OrderAxis::Pp ? Axis::Pp : Axis::Tp);
    }
  }
}

Group Mesh::group(int rank, const std::vector<Axis>& axes) const {
  std::vector<int> ranks = {rank};
  std::vector<std::string> names;
  for (const Axis axis : axes) {
    if (size(axis) > 1) names.emplace_back(axis_name(axis));
    std::vector<int> wider;
    for (const int member : ranks) {
      for (int position = 0; position < size(axis); ++position) wider.push_back(moved(member, axis, position));
    }
    ranks = std::move(wider);
  }
  std::ranges::sort(ranks);
  return {names.empty() ? "self" : join(names, "+"), ranks};
}

}  // namespace isograd
