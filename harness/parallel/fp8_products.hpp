#pragma once

#include "harness/parallel/parameter_store.hpp"
#include "harness/parallel/pass.hpp"

namespace isograd {

/// The three products of a projection in fp8. A weight has one scale, however it is sharded, and any other operand has
/// one for all that this rank multiplies at once. Results are in fp32. A projection goes by its name without ".weight".
class Fp8Products {
 public:
  Fp8Products(const Context& context, ParameterStore& parameters) : context_(context), parameters_(parameters) {}

  /// The outputs of projections that share an input, side by side.
  at::Tensor forward(const Strings& projections, const at::Tensor& x, const TokenIds& tokens);
  at::Tensor input_gradient(const std::string& projection, const at::Tensor& gradient, const TokenIds& tokens);
  at::Tensor weight_gradient(const at::Tensor& gradient, const at::Tensor& x) const;

  /// Moves the operands that it has kept there.
  void hand_over(Choices& choices);

 private:
  struct Kept {
    int64_t first_column;
    std::map<int, std::pair<reference::Quantised, at::Tensor>> passes;  ///< With their tokens.
  };

  reference::Quantised operand(bool is_gradient, const std::string& projection, const at::Tensor& x,
                               const TokenIds& tokens);
  reference::Quantised weight(const std::string& projection);

  const Context& context_;
  ParameterStore& parameters_;
  std::map<std::string, Kept> operands_;
  Choices weights_;
};

}  // namespace isograd
