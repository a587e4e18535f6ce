#include "harness/bench/perfetto.hpp"

#include <cmath>

namespace isograd {
namespace {

/// Slices on one thread must nest, so one that only overlaps another goes to a further thread of its lane.
struct Thread {
  bool takes(int64_t start, int64_t end) {
    while (!open_until.empty() && open_until.back() <= start) open_until.pop_back();
    return open_until.empty() || (lane == compute_lane && end <= open_until.back());
  }
  std::string lane;
  std::vector<int64_t> open_until;
};

Json named(const char* what, size_t rank, size_t thread, const std::string& name) {
  return {{"ph", "M"}, {"name", what}, {"pid", rank}, {"tid", thread}, {"args", {{"name", name}}}};
}

}  // namespace

Json perfetto_timeline(const std::vector<std::vector<Slice>>& ranks) {
  double origin = INFINITY;
  for (const std::vector<Slice>& slices : ranks) {
    for (const Slice& slice : slices) origin = std::min(origin, slice.start);
  }
  const auto microseconds = [&](double time) { return static_cast<int64_t>(std::llround((time - origin) * 1e6)); };
  Json events = Json::array();
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    // Perfetto takes the ids 0 for the system's idle task.
    events.push_back(named("process_name", rank + 1, 1, fmt::format("rank {}", rank)));
    std::vector<Slice> slices = ranks[rank];
    std::ranges::stable_sort(slices, {},
                             [&](const Slice& slice) { return std::pair(microseconds(slice.start), -slice.end); });
    std::vector<Thread> threads;
    for (const Slice& slice : slices) {
      const int64_t start = microseconds(slice.start);
      const int64_t end = microseconds(slice.end);
      size_t thread = 0;
      while (thread < threads.size() && !(threads[thread].lane == slice.lane && threads[thread].takes(start, end)))
        ++thread;
      if (thread == threads.size()) {
        threads.push_back({slice.lane, {}});
        events.push_back(named("thread_name", rank + 1, thread + 1, slice.lane));
      }
      threads[thread].open_until.push_back(end);
      events.push_back({{"ph", "X"},
                        {"name", slice.name},
                        {"pid", rank + 1},
                        {"tid", thread + 1},
                        {"ts", start},
                        {"dur", end - start}});
    }
  }
  return {{"displayTimeUnit", "ms"}, {"traceEvents", events}};
}

}  // namespace isograd
