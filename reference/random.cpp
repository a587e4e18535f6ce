#include "reference/random.hpp"

#include <numbers>

#include "harness/support/text.hpp"

namespace isograd::reference {

at::Tensor initial_values(const ParameterSpec& spec, uint64_t seed, const Box& box, Range part) {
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

at::Tensor dropout_mask(uint64_t seed, double rate, const MaskBlock& block) {
  const RandomStream random(seed, cat("dropout/", block.step, '/', block.site));
  at::Tensor mask = at::empty({block.tokens.size(), block.columns.size()}, at::kBool);
  auto* out = mask.data_ptr<bool>();
  for (int64_t token = block.tokens.begin; token < block.tokens.end; ++token) {
    for (int64_t column = block.columns.begin; column < block.columns.end; ++column) {
      *out++ = random.uniform(token * block.width + column) >= rate;
    }
  }
  return mask;
}

}  // namespace isograd::reference
