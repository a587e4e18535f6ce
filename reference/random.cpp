#include "reference/random.hpp"

#include "harness/support/text.hpp"

namespace isograd::reference {

RandomStream dropout_stream(uint64_t seed, const MaskBlock& block) {
  return {seed, fmt::format("dropout/{}/{}", block.step, block.site)};
}

at::Tensor dropout_mask(uint64_t seed, double rate, const MaskBlock& block) {
  const RandomStream random = dropout_stream(seed, block);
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
