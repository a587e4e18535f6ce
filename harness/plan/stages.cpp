// Where a pipeline cuts the model.

#include "harness/plan/rank_plan.hpp"

namespace isograd {
namespace {

std::vector<Range> even_chunks(const Architecture& model, int64_t count) {
  const auto first_of = [&](int64_t layer) {
    return std::ranges::lower_bound(model.segments, layer, {}, &SegmentSpec::layer) - model.segments.begin();
  };
  std::vector<Range> chunks;
  for (int64_t chunk = 0; chunk < count; ++chunk) {
    const Range layers = Range{0, model.dims.layers}.part(chunk, count);
    chunks.push_back({first_of(layers.begin), first_of(layers.end)});
  }
  return chunks;
}

/// Element i is the cost of the segments before segment i. Whole numbers, so that every machine cuts alike.
using Costs = std::vector<int64_t>;

Costs running_costs(const Architecture& model, int64_t seq_len, bool recompute) {
  Costs before = {0};
  for (int segment = 0; segment < std::ssize(model.segments); ++segment) {
    const auto forward = static_cast<int64_t>(model.flops_per_token(segment, seq_len)) / 3;
    const bool again = recompute && model.segments[segment].kind != SegmentKind::Head;
    before.push_back(before.back() + forward * (again ? 4 : 3));
  }
  return before;
}

/// Element n is the first segment of the longest end of the model that n chunks of at most this cost can hold.
std::vector<int64_t> earliest_starts(const Costs& before, int64_t count, int64_t most) {
  std::vector<int64_t> starts = {std::ssize(before) - 1};
  while (std::ssize(starts) <= count)
    starts.push_back(std::ranges::lower_bound(before, before[starts.back()] - most) - before.begin());
  return starts;
}

/// The dearest chunk is as cheap as it can be. Within that, each takes as nearly as it can an equal share of the rest.
std::vector<Range> balanced_chunks(const Costs& before, int64_t count) {
  int64_t most = before.back();
  for (int64_t too_little = 0; most - too_little > 1;) {
    const int64_t middle = std::midpoint(too_little, most);
    (earliest_starts(before, count, middle).back() == 0 ? most : too_little) = middle;
  }
  const std::vector<int64_t> starts = earliest_starts(before, count, most);
  const int64_t segments = std::ssize(before) - 1;
  std::vector<Range> chunks;
  for (int64_t begin = 0, later = count - 1; later >= 0; --later) {
    const int64_t share = (before.back() - before[begin]) / (later + 1);
    const auto cost = [&](int64_t end) { return before[end] - before[begin]; };
    // The embedding costs nothing, and is no chunk by itself.
    int64_t end = std::max({begin + 1, starts[later], int64_t{2}});
    while (end < segments - later && cost(end + 1) <= most && cost(end + 1) - share <= share - cost(end)) ++end;
    chunks.push_back({std::exchange(begin, end), end});
  }
  return chunks;
}

/// The chunks' remainders can pile up on one stage. This moves single segments to a neighbouring chunk for as long as
/// that brings the two stages closer.
void level_stages(std::vector<Range>& chunks, const Costs& before, size_t stages) {
  const auto cost = [&](Range segments) { return before[segments.end] - before[segments.begin]; };
  std::vector<int64_t> loads(stages);
  for (size_t i = 0; i < chunks.size(); ++i) loads[i % stages] += cost(chunks[i]);
  const auto hand_over = [&](size_t from, size_t to) {
    const int64_t segment = to > from ? chunks[from].end - 1 : chunks[from].begin;
    const int64_t moved = cost({segment, segment + 1});
    if (moved == cost(chunks[from]) || loads[to % stages] + moved >= loads[from % stages]) return false;
    loads[from % stages] -= moved;
    loads[to % stages] += moved;
    chunks[std::min(from, to)].end = chunks[std::max(from, to)].begin = to > from ? segment : segment + 1;
    return true;
  };
  for (bool changed = true; changed;) {
    changed = false;
    for (size_t i = 0; i + 1 < chunks.size(); ++i) changed = hand_over(i, i + 1) || hand_over(i + 1, i) || changed;
  }
}

}  // namespace

std::vector<Range> chunk_segments(const Workload& workload, const Layout& layout) {
  const Architecture model(workload.model);
  const int64_t count = int64_t{layout.pp} * layout.chunks;
  if (!layout.balanced) return even_chunks(model, count);
  const Costs before = running_costs(model, workload.seq_len, layout.recompute);
  std::vector<Range> chunks = balanced_chunks(before, count);
  level_stages(chunks, before, layout.pp);
  return chunks;
}

}  // namespace isograd
