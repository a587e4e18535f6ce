#pragma once

#include "harness/parallel/tensor_parallel.hpp"

namespace isograd {

/// Takes a copy of each token to each of its experts, and the results back. Each direction is the other's backward.
///
/// On the tokens' side, rows are *sorted* by expert. On the experts' side they lie by expert, and then by the rank that
/// sent them. No token is dropped, so any block may be of any size.
class Dispatch {
 public:
  /// `chosen` is [tokens, top_k]. The ep ranks share their counts here, which waits for the device.
  Dispatch(const Context& context, const at::Tensor& chosen);

  /// From one row for each token to the sorted rows.
  at::Tensor spread(const at::Tensor& of_tokens) const { return of_tokens.index_select(0, sources_); }
  /// From sorted rows to each token's sum of them, in the master dtype. `weights` is like `chosen`, or undefined.
  at::Tensor collect(const at::Tensor& sorted, const at::Tensor& weights) const;
  /// From a value for each choice to a column beside the sorted rows, and back.
  at::Tensor sort(const at::Tensor& of_choices) const { return of_choices.reshape({-1, 1}).index_select(0, order_); }
  at::Tensor unsort(const at::Tensor& sorted) const {
    return sorted.index_select(0, places_.flatten()).view(places_.sizes());
  }

  Arriving to_experts(const at::Tensor& sorted) const { return move(sorted, of_tokens_, of_experts_); }
  Arriving to_tokens(const at::Tensor& rows) const { return move(rows, of_experts_, of_tokens_); }

  /// Those of one of this rank's experts, on the experts' side.
  Range rows_of(int64_t expert) const;
  /// The sorted rows that stay on this rank.
  Range local_rows() const;

 private:
  Arriving move(const at::Tensor& rows, const std::vector<PeerRows>& from, const std::vector<PeerRows>& to) const;

  const Context& context_;
  Communicator& group_;
  at::Tensor order_;    ///< For each sorted row, its place among the flattened choices.
  at::Tensor sources_;  ///< And its token.
  at::Tensor places_;   ///< For each choice, its sorted row.
  std::vector<PeerRows> of_tokens_;
  std::vector<PeerRows> of_experts_;
};

}  // namespace isograd
