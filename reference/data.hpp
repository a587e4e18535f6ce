#pragma once

#include <ATen/ATen.h>

#include <optional>

#include "harness/plan/workload.hpp"
#include "harness/support/files.hpp"

namespace isograd::reference {

/// The target of a position that does not count to the loss.
constexpr int64_t ignored_target = -100;

struct Batch {
  at::Tensor inputs;     ///< [rows, seq_len], int64, on the CPU.
  at::Tensor targets;    ///< The next token, or ignored_target in the tail of a row and at the end of a document.
  at::Tensor positions;  ///< Within the token's document.
  at::Tensor starts;     ///< Where in the row that document starts. A token attends from there to itself.
};

/// The numbers in these ranges, in order.
at::Tensor indices_of(const std::vector<Range>& ranges);

/// Any rows of any step's global batch. Rows count unequal numbers of tokens, so that wrong weighting shows.
class Dataset {
 public:
  explicit Dataset(const Workload& workload);

  Batch rows(int step, Range rows) const;
  /// How many targets of these rows count to the loss.
  int64_t loss_tokens(int step, Range rows) const;

 private:
  int64_t row_length(int64_t sample) const;
  std::vector<Range> documents(int64_t sample) const;
  /// The positions whose targets count.
  std::vector<Range> counted(int64_t sample) const;
  std::vector<int64_t> row(int64_t sample) const;
  std::vector<int64_t> synthetic_row(int64_t sample) const;

  Workload workload_;
  std::optional<File> text_;
  int64_t text_size_ = 0;
};

}  // namespace isograd::reference
