#include "reference/weights.hpp"

#include <fcntl.h>

#include <numbers>

#include "harness/spec/checkpoint.hpp"
#include "harness/support/hash.hpp"

namespace isograd::reference {
namespace {

at::Tensor seeded_values(const ParameterSpec& spec, uint64_t seed, const Box& box, Range part) {
  const RandomStream random(seed, spec.name);
  const auto width = static_cast<float>(spec.init_std * 2 * std::numbers::sqrt3);
  const int64_t columns = box.extent.back();
  const int64_t first_row = spec.shape.size() == 2 ? box.offset[0] : 0;
  at::Tensor values = at::empty({part.size()}, at::kFloat);
  auto* out = values.data_ptr<float>();
  for (int64_t i = part.begin; i < part.end;) {
    const int64_t row = i / columns;
    const int64_t shift = (first_row + row) * spec.shape.back() + box.offset.back() - row * columns;
    for (const int64_t end = std::min(part.end, (row + 1) * columns); i < end; ++i) {
      out[i - part.begin] = (random.uniform(i + shift) - 0.5F) * width;
    }
  }
  return spec.role == Role::NormWeight ? values.add_(1) : values;
}

/// A vector counts as one column.
at::Tensor read_block(const Checkpoint::Stored& stored, Range rows, Range columns) {
  static const std::map<std::string, at::ScalarType> dtypes = {{"F64", at::kDouble},
                                                               {"F32", at::kFloat},
                                                               {"F16", at::kHalf},
                                                               {"BF16", at::kBFloat16},
                                                               {"F8_E4M3", at::kFloat8_e4m3fn},
                                                               {"F8_E5M2", at::kFloat8_e5m2}};
  const at::Tensor block = at::empty({rows.size(), columns.size()}, dtypes.at(stored.entry.dtype));
  const int64_t width = stored.entry.shape.size() == 2 ? stored.entry.shape[1] : 1;
  const int64_t size = block.element_size();
  const int64_t rows_at_once = columns.size() == width ? rows.size() : 1;
  const File file(stored.file, O_RDONLY);
  for (int64_t row = 0; row < rows.size(); row += rows_at_once) {
    file.read_at(static_cast<std::byte*>(block.data_ptr()) + row * columns.size() * size,
                 rows_at_once * columns.size() * size,
                 stored.entry.bytes.begin + ((rows.begin + row) * width + columns.begin) * size);
  }
  return block.to(at::kFloat);
}

at::Tensor stored_values(const Checkpoint::Stored& stored, const Box& box, Range part) {
  const Range inputs = box.extent.size() == 2 ? Range{box.offset[1], box.offset[1] + box.extent[1]} : Range{0, 1};
  const int64_t width = inputs.size();
  const int64_t first = stored.first_output + box.offset[0];
  const Range outputs{first + part.begin / width, first + round_up(part.end, width) / width};
  const at::Tensor block =
      stored.transposed ? read_block(stored, inputs, outputs).t() : read_block(stored, outputs, inputs);
  return block.reshape({-1}).narrow(0, part.begin % width, part.size());
}

}  // namespace

at::Tensor initial_values(const Workload& workload, const ParameterSpec& spec, const Box& box, Range part) {
  if (!workload.checkpoint || part.size() == 0) return seeded_values(spec, workload.seed, box, part);
  return stored_values(workload.checkpoint->locate(spec.name), box, part);
}

}  // namespace isograd::reference
