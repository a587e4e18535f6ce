#include "harness/parallel/fp8_products.hpp"

#include "reference/anchors.hpp"

namespace isograd {

using reference::Quantised;

Quantised Fp8Products::operand(bool is_gradient, const std::string& projection, const at::Tensor& x,
                               const TokenIds& tokens) {
  Quantised result = reference::quantise(x, is_gradient ? reference::fp8_backward : reference::fp8_forward);
  if (!context_.keeps_operands) return result;
  Kept& kept = operands_[(is_gradient ? reference::gradient_site : reference::input_site) + projection];
  kept.first_column = context_.locate(projection + ".weight").slot->box.offset[is_gradient ? 0 : 1];
  kept.passes[tokens.pass] = {result, tokens.ids};
  return result;
}

Quantised Fp8Products::weight(const std::string& projection) {
  const std::string name = projection + ".weight";
  Quantised result = parameters_.quantised(name);
  if (context_.keeps_operands && !weights_.contains("values/weight/" + name)) {
    weights_["values/weight/" + name] = result.values.view(at::kByte).clone().view(reference::fp8_forward);
    weights_["scales/weight/" + name] = result.scale.view({1});
    weights_["offset/weight/" + name] = at::tensor(context_.locate(name).slot->box.offset);
  }
  return result;
}

at::Tensor Fp8Products::forward(const Strings& projections, const at::Tensor& x, const TokenIds& tokens) {
  const Quantised input = operand(/*is_gradient=*/false, projections.front(), x, tokens);
  std::vector<at::Tensor> outputs;
  for (const std::string& name : projections) outputs.push_back(context_.kernels.fp8_product(input, weight(name).t()));
  return outputs.size() == 1 ? outputs.front() : at::cat(outputs, 1);
}

at::Tensor Fp8Products::input_gradient(const std::string& projection, const at::Tensor& gradient,
                                       const TokenIds& tokens) {
  return context_.kernels.fp8_product(operand(/*is_gradient=*/true, projection, gradient, tokens), weight(projection));
}

at::Tensor Fp8Products::weight_gradient(const at::Tensor& gradient, const at::Tensor& x) const {
  return context_.kernels.fp8_product(reference::quantise(gradient, reference::fp8_backward).t(),
                                      reference::quantise(x, reference::fp8_forward));
}

void Fp8Products::hand_over(Choices& choices) {
  choices.merge(std::exchange(weights_, {}));
  for (const auto& [site, kept] : std::exchange(operands_, {})) {
    std::vector<at::Tensor> bytes;
    std::vector<at::Tensor> scales;
    std::vector<at::Tensor> tokens;
    for (const auto& [pass, part] : kept.passes) {
      bytes.push_back(part.first.values.view(at::kByte));
      scales.push_back(part.first.scale.expand({part.second.size(0)}));
      tokens.push_back(part.second);
    }
    choices["values/" + site] = at::cat(bytes).view(kept.passes.begin()->second.first.values.scalar_type());
    choices["scales/" + site] = at::cat(scales);
    choices["tokens/" + site] = at::cat(tokens);
    choices["offset/" + site] = at::tensor(Shape{0, kept.first_column});
  }
}

}  // namespace isograd
