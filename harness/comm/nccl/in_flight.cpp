#include "harness/comm/nccl/in_flight.hpp"

namespace isograd {

class InFlight::Awaited : public Work {
 public:
  Awaited(InFlight& owner, const SideStream* stream, std::shared_ptr<Marker> marker)
      : owner_(owner), stream_(stream), marker_(std::move(marker)) {}

  void wait() override {
    marker_->wait();
    const std::scoped_lock lock(owner_.mutex_);
    std::deque<Entry>& entries = owner_.streams_[stream_];
    const auto own = std::ranges::find(entries, marker_, &Entry::marker);
    // A stream runs in order, so the wait covers its earlier calls too.
    if (own != entries.end()) std::for_each(entries.begin(), own + 1, [](Entry& entry) { entry.call.reset(); });
  }

 private:
  InFlight& owner_;
  const SideStream* stream_;
  std::shared_ptr<Marker> marker_;
};

void InFlight::begin(const SideStream* stream, int64_t number, const Call& call) {
  const std::scoped_lock lock(mutex_);
  streams_[stream].push_back({number, call, nullptr});
}

Handle InFlight::end(SideStream* stream) {
  const std::shared_ptr<Marker> marker = stream->mark();
  const std::scoped_lock lock(mutex_);
  streams_[stream].back().marker = marker;
  return std::make_shared<Awaited>(*this, stream, marker);
}

void InFlight::prune() {
  const std::scoped_lock lock(mutex_);
  for (auto& [stream, entries] : streams_) {
    while (!entries.empty() && entries.front().finished()) entries.pop_front();
  }
  std::erase_if(streams_, [](const auto& stream) { return stream.second.empty(); });
}

std::optional<int64_t> InFlight::oldest() {
  const std::scoped_lock lock(mutex_);
  std::optional<int64_t> oldest;
  for (const auto& [stream, entries] : streams_) {
    const auto running = std::ranges::find_if_not(entries, &Entry::finished);
    if (running != entries.end()) oldest = std::min(running->number, oldest.value_or(running->number));
  }
  return oldest;
}

}  // namespace isograd
