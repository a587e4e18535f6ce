#pragma once

#include <functional>
#include <map>
#include <optional>

#include "reference/data.hpp"

namespace isograd::reference {

/// Stands at an operand of an fp8 product. It gets the operand's site, its tokens and its values, and gives the values
/// to multiply.
using Quantiser = std::function<at::Tensor(const std::string&, const at::Tensor&, const at::Tensor&)>;

// An operand's site is one of these, and the name of its projection. Projections with one input go by the first.
constexpr const char* input_site = "input/";
constexpr const char* gradient_site = "gradient/";

/// Rounding can flip a router's choice, an overflow or an fp8 value, and two sound runs then part. So a step takes
/// these from the subject, as it takes its parameters, and the judge checks each by itself. Tokens are numbered in the
/// flattened global batch.
struct Anchors {
  /// By segment: [tokens, top_k], on the CPU. Where that is missing or -1, the step makes its own choice.
  std::map<std::string, at::Tensor> experts = {};
  double loss_scale = 1;
  bool is_skipped = false;
  Quantiser operands = {};  ///< Without it, an fp8 model quantises for itself, and any other not at all.

  // Mistakes that a diagnosis tries.
  /// The gradient is that of each row's summed loss times its weight, and not of the mean loss.
  std::vector<double> row_weights = {};
  std::function<void(Batch&)> edit = {};
  /// For each token, a number from 0. Tokens with one number are balanced by themselves.
  at::Tensor balanced_with = {};

  /// One device sums over more tokens than a rank does, and may overflow where no rank did. Lowers the loss scale for
  /// another try, if it can.
  bool make_room() { return loss_scale > 1 && (loss_scale /= 4) > 0; }
};

/// What a layer's router did in a step. On the CPU.
struct Routing {
  at::Tensor experts;  ///< [tokens, top_k]
  /// For each token, by how much the best logit that it passed over beats the worst that it chose. In fp64.
  at::Tensor regrets;
  at::Tensor shares = {};  ///< Once all tokens are routed: for each group that is balanced, each expert's share of it.
};

}  // namespace isograd::reference
