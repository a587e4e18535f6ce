#pragma once

#include <deque>

#include "reference/model.hpp"

namespace isograd::reference {

/// One device's losses on a step's global batch.
struct Losses {
  at::Tensor of_tokens;  ///< [batch, seq_len], fp64, on the CPU; 0 where a target is ignored.
  std::vector<int64_t> row_tokens;
  at::Tensor counted;                       ///< [batch, seq_len], true where a target counts.
  std::map<std::string, Routing> routings;  ///< By segment.

  int64_t tokens(Range rows) const {
    return std::accumulate(row_tokens.begin() + rows.begin, row_tokens.begin() + rows.end, int64_t{0});
  }
  int64_t tokens() const { return tokens({0, std::ssize(row_tokens)}); }
  double mean() const { return of_tokens.sum().item<double>() / static_cast<double>(tokens()); }
};

/// A trained parameter's gradient, or some rows of a table's.
struct GradientBlock {
  const ParameterSpec* parameter;
  Range span;         ///< In the flattened parameter.
  at::Tensor values;  ///< Flat, in the master dtype, on any device.
};

/// One step of a model, forward and then backward, with one segment's weights and one chunk's activations at a time.
/// It keeps each segment's input in a store, and computes the segment again on the way back.
class Walk {
 public:
  /// Walks forward. The gradient is that of the mean loss and any balancing loss, without the loss scale.
  Walk(const Model& model, Parameters parameters, int step, Anchors anchors = {})
      : Walk(model, std::move(parameters), step, std::move(anchors), /*returns=*/true) {}
  /// Forward alone, which keeps no inputs.
  static Losses losses_of(const Model& model, Parameters parameters, int step, Anchors anchors = {}) {
    return Walk(model, std::move(parameters), step, std::move(anchors), /*returns=*/false).losses_;
  }

  Walk(const Walk&) = delete;
  Walk& operator=(const Walk&) = delete;

  const Losses& losses() const { return losses_; }
  /// Walks back until a gradient is complete. Models with equal chunks give the same blocks in the same order, and
  /// those of a table follow each other.
  std::optional<GradientBlock> next();

 private:
  /// Some rows of the batch. The tensors have one entry for each token.
  struct Chunk {
    Range tokens;
    at::Tensor places;  ///< Of its inputs in `words_`. On the CPU.
    at::Tensor targets;
    at::Tensor weights;  ///< In the loss.
    // Over the vocabulary so far.
    at::Tensor largest_logit;
    at::Tensor exponentials;  ///< Their sum, with the largest logit taken off.
    at::Tensor target_logit;
    Rows rows;
  };

  Walk(const Model& model, Parameters parameters, int step, Anchors anchors, bool returns);

  void load_batch();
  void look_up();
  void forward(int segment);
  void share_out(Routing& routing) const;
  void score();
  at::Tensor library_sums(const Store& logits, const Chunk& chunk) const;
  void backward_logits(Range block);
  void backward(int segment);
  void backward_embedding(Range block);

  at::Tensor as_factor(const at::Tensor& matrix) const;
  Tensors weights_of(const SegmentSpec& segment) const;
  at::Tensor table_rows(const ParameterSpec& table, Range block) const;
  /// The part of `words_` that lies in a block of the vocabulary.
  Range words_in(Range block) const;
  std::string input_of(int segment) const { return fmt::format("input {}", returns_ ? segment : 0); }
  at::Tensor read(const std::string& stream, const Chunk& chunk) const;
  void write(const std::string& stream, const Chunk& chunk, const at::Tensor& values);

  const Model& model_;
  Parameters parameters_;
  int step_;
  Anchors anchors_;
  bool returns_;
  int segments_;
  int64_t hidden_;
  const ParameterSpec& embedding_;
  const ParameterSpec& head_;
  std::vector<Range> blocks_;  ///< Of the vocabulary.
  Store store_;
  std::vector<Chunk> chunks_;
  at::Tensor words_;     ///< The ids that the batch has, in order.
  at::Tensor of_words_;  ///< The gradients of their rows of the embedding.
  Losses losses_;
  size_t stage_ = 0;  ///< Of the way back: the head's blocks, the segments, and the embedding's blocks.
  std::deque<GradientBlock> ready_;
};

}  // namespace isograd::reference
