#include "harness/comm/nccl/side_stream.hpp"

#include <ATen/DeviceAccelerator.h>

namespace isograd {
namespace {

class EventMarker : public Marker {
 public:
  explicit EventMarker(const c10::Stream& stream) : event_(stream.device_type()) { event_.record(stream); }

  void wait() override { event_.block(at::accelerator::getCurrentStream(event_.device_index())); }
  bool passed() override { return event_.query(); }

 private:
  c10::Event event_;
};

}  // namespace

void SideStream::follow_compute() {
  ready_.record(at::accelerator::getCurrentStream(stream_.device_index()));
  ready_.block(stream_);
}

std::shared_ptr<Marker> SideStream::mark() { return std::make_shared<EventMarker>(stream_); }

}  // namespace isograd
