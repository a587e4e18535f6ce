// The stand-in's operators: the CPU's kernels, run on CPU tensors that share the device tensors' memory.

#include <ATen/DeviceAccelerator.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "tests/device/standin.hpp"

namespace isograd::standin_device {
namespace {

constexpr c10::DispatchKeySet device_keys(c10::DispatchKey::PrivateUse1);
constexpr c10::DispatchKeySet cpu_keys(c10::DispatchKey::CPU);

c10::Stream stream_of(c10::Device device) { return at::accelerator::getCurrentStream(device.index()); }

at::Tensor on_host(const at::Tensor& tensor, Access access) {
  const at::TensorOptions options = at::dtype(tensor.scalar_type());
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), options);
  const size_t bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  const std::shared_ptr<void> host = use(stream_of(tensor.device()), tensor.const_data_ptr(), bytes, access);
  return at::from_blob(host.get(), tensor.sizes(), tensor.strides(), [host](void* /*data*/) {}, options);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                         std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(type), device_keys,
                                           c10::dtype_or_default(dtype));
}

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                 std::optional<at::Device> device, std::optional<bool> /*pinned*/,
                 std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, c10::GetAllocator(type), device_keys, c10::dtype_or_default(dtype), format);
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the operator's schema has this signature.
const at::Tensor& resize_storage(const at::Tensor& tensor, at::IntArrayRef sizes,
                                 std::optional<at::MemoryFormat> /*format*/) {
  if (tensor.sizes() == sizes) return tensor;
  const size_t bytes = at::detail::computeStorageNbytesContiguous(sizes, tensor.itemsize(), tensor.storage_offset());
  const c10::Storage& storage = tensor.storage();
  if (bytes > storage.nbytes()) {
    const c10::DeviceGuard guard(tensor.device());
    c10::DataPtr larger = c10::GetAllocator(type)->allocate(bytes);
    if (const size_t kept = storage.nbytes(); kept > 0) {
      const c10::Stream stream = stream_of(tensor.device());
      std::memcpy(use(stream, larger.get(), kept, Access::Write).get(),
                  use(stream, storage.data(), kept, Access::Read).get(), kept);
    }
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(bytes);
  }
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

at::Tensor copy_from(const at::Tensor& source, const at::Tensor& destination, bool non_blocking) {
  const at::Tensor from = source.is_cpu() ? source : on_host(source, Access::Read);
  (destination.is_cpu() ? destination : on_host(destination, Access::Write)).copy_(from);
  if (!non_blocking && source.is_cpu() != destination.is_cpu())
    stream_of((source.is_cpu() ? destination : source).device()).synchronize();
  return destination;
}

/// One operation's tensors, on their way to the CPU and back.
class Arguments {
 public:
  explicit Arguments(const c10::FunctionSchema& schema) : schema_(schema) {}

  c10::IValue lower(const c10::IValue& value, const c10::Argument& argument) {
    const Access access =
        argument.alias_info() != nullptr && argument.alias_info()->isWrite() ? Access::Write : Access::Read;
    if (value.isDevice()) return at::Device(at::kCPU);
    if (value.isTensor())
      return lower(value.toTensor(), access, value.toTensor().defined() && value.toTensor().dim() == 0);
    if (!value.isList()) return value;
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      if (list.get(i).isTensor()) list.set(i, lower(list.get(i).toTensor(), access, argument.name() == "indices"));
    }
    return list;
  }

  /// Outputs that the kernel had to resize were computed in memory of their own.
  void write_back() const {
    for (const auto& [original, lowered] : written_) {
      if (original.sizes() != lowered.sizes()) copy_from(lowered, resize_storage(original, lowered.sizes(), {}), true);
    }
  }

  c10::IValue raise(const c10::IValue& value) const {
    if (value.isTensorList()) {
      c10::List<at::Tensor> list;
      for (const at::Tensor& tensor : value.toTensorVector()) list.push_back(raise(tensor));
      return list;
    }
    // A number for the host makes it wait.
    if (value.isScalar()) stream_of(device()).synchronize();
    return value.isTensor() ? raise(value.toTensor()) : value;
  }

 private:
  c10::Device device() const { return device_.value_or(c10::Device(type, at::accelerator::getDeviceIndex())); }

  at::Tensor lower(const at::Tensor& tensor, Access access, bool may_be_on_cpu) {
    if (!tensor.defined() || (tensor.is_cpu() && may_be_on_cpu && access == Access::Read)) return tensor;
    if (!device_ && !tensor.is_cpu()) device_ = tensor.device();
    TORCH_CHECK(tensor.device() == device(), schema_.name(), " mixes devices: ", tensor.device(), " and ", device());
    at::Tensor lowered = on_host(tensor, access);
    if (access == Access::Write) written_.emplace_back(tensor, lowered);
    return lowered;
  }

  at::Tensor raise(const at::Tensor& tensor) const {
    if (!tensor.defined()) return tensor;
    for (const auto& [original, lowered] : written_) {
      if (lowered.is_same(tensor)) return original;
    }
    return copy_from(tensor, empty_strided(tensor.sizes(), tensor.strides(), tensor.scalar_type(), {}, device(), {}),
                     true);
  }

  const c10::FunctionSchema& schema_;
  std::optional<c10::Device> device_;
  std::vector<std::pair<at::Tensor, at::Tensor>> written_;
};

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const c10::AliasInfo* alias = schema.returns().empty() ? nullptr : schema.returns().front().alias_info();
  // A view touches no memory, so the CPU's kernel serves as it is.
  if (alias != nullptr && !alias->isWrite()) {
    op.redispatchBoxed(cpu_keys, stack);
    return;
  }
  Arguments arguments(schema);
  const size_t first = stack->size() - schema.arguments().size();
  for (size_t i = first; i < stack->size(); ++i)
    (*stack)[i] = arguments.lower((*stack)[i], schema.arguments()[i - first]);
  op.redispatchBoxed(cpu_keys, stack);
  arguments.write_back();
  for (size_t i = first; i < stack->size(); ++i) (*stack)[i] = arguments.raise((*stack)[i]);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_storage);
  library.impl("_copy_from", copy_from);
}

}  // namespace isograd::standin_device
