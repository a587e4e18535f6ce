#pragma once

#include "harness/measure/timeline.hpp"
#include "harness/protocol/job.hpp"

namespace isograd {

/// A rank's part of the timeline, while it is being recorded.
class Slices {
 public:
  explicit Slices(c10::Device device) : timeline_(device) {}

  /// `key` names the slice until it is closed. Closing a key that is not open does nothing.
  void open(int64_t key, const std::string& lane, const std::string& name) {
    close(key);
    open_[key] = entries_.size();
    entries_.push_back({{lane, name}, timeline_.mark(), 0});
  }
  void close(int64_t key) {
    if (const auto node = open_.extract(key)) entries_[node.mapped()].end = timeline_.mark();
  }

  std::vector<Slice> finish() {
    while (!open_.empty()) close(open_.begin()->first);
    const std::vector<double> times = timeline_.times();
    std::vector<Slice> slices;
    for (const auto& [slice, start, end] : entries_)
      slices.push_back({slice.lane, slice.name, times[start], times[end]});
    return slices;
  }

 private:
  struct Entry {
    Slice slice;
    size_t start;
    size_t end;
  };
  Timeline timeline_;
  std::vector<Entry> entries_;
  std::map<int64_t, size_t> open_;
};

}  // namespace isograd
