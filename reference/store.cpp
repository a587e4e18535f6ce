#include "reference/store.hpp"

#include <fcntl.h>

#include <random>

#include "harness/support/text.hpp"

namespace isograd::reference {

Store::Array Store::allocate(at::ScalarType dtype, int64_t size) {
  const int64_t bytes = size * static_cast<int64_t>(c10::elementSize(dtype));
  if (bytes <= spill_.kept_bytes - kept_) {
    kept_ += bytes;
    return {dtype, size, at::empty({size}, dtype)};
  }
  if (!file_) {
    // Network file systems have no O_TMPFILE.
    const fs::path path = spill_.folder / fmt::format("isograd-spill-{}", std::random_device()());
    file_.emplace(path, O_RDWR | O_CREAT | O_EXCL);
    fs::remove(path);
  }
  return {dtype, size, {}, std::exchange(spilled_, spilled_ + bytes)};
}

void Store::write(const std::string& name, int64_t size, int64_t offset, const at::Tensor& values) {
  if (!has(name)) arrays_.emplace(name, allocate(values.scalar_type(), size));
  const Array& array = arrays_.at(name);
  const at::Tensor flat = values.detach().reshape({-1});
  if (!file_ || array.memory.defined()) {
    array.memory.narrow(0, offset, flat.numel()).copy_(flat);
    return;
  }
  const at::Tensor host = flat.to(at::kCPU, array.dtype).contiguous();
  file_->write_at(host.data_ptr(), host.nbytes(), array.start + offset * host.element_size());
}

at::Tensor Store::read(const std::string& name, Range span) const {
  const Array& array = arrays_.at(name);
  if (!file_ || array.memory.defined()) return array.memory.narrow(0, span.begin, span.size()).clone();
  at::Tensor values = at::empty({span.size()}, array.dtype);
  file_->read_at(values.data_ptr(), values.nbytes(), array.start + span.begin * values.element_size());
  return values;
}

}  // namespace isograd::reference
