#include "reference/walk.hpp"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include "harness/support/slices.hpp"

namespace isograd::reference {
namespace {

constexpr const char* gradient_stream = "gradient";
constexpr const char* tied_gradient = "tied head";

Range times(Range range, int64_t factor) { return {range.begin * factor, range.end * factor}; }

/// Targets as columns of one block's logits.
struct Columns {
  Columns(const at::Tensor& targets, Range block)
      : index((targets - block.begin).clamp(0, block.size() - 1)), inside((index + block.begin).eq(targets)) {}

  at::Tensor index;  ///< Any column where the target is in another block.
  at::Tensor inside;
};

}  // namespace

Walk::Walk(const Model& model, Parameters parameters, int step, Anchors anchors, bool returns)
    : model_(model),
      parameters_(std::move(parameters)),
      step_(step),
      anchors_(std::move(anchors)),
      returns_(returns),
      segments_(static_cast<int>(model.architecture.segments.size())),
      hidden_(model.workload.model.hidden),
      embedding_(model.architecture.parameters.front()),
      head_(model.workload.model.tied ? embedding_ : model.architecture.parameters.back()),
      blocks_(parts_of({0, model.workload.model.vocab}, model.setting.chunks.vocabulary)),
      store_(model.setting.spill) {
  load_batch();
  look_up();
  for (int segment = 0; segment < segments_; ++segment) forward(segment);
  score();
}

at::Tensor Walk::read(const std::string& stream, const Chunk& chunk) const {
  return store_.read(stream, times(chunk.tokens, hidden_)).view({-1, hidden_}).to(model_.setting.device);
}

void Walk::write(const std::string& stream, const Chunk& chunk, const at::Tensor& values) {
  store_.write(stream, chunks_.back().tokens.end * hidden_, chunk.tokens.begin * hidden_, values);
}

at::Tensor Walk::as_factor(const at::Tensor& matrix) const {
  return (model_.setting.bf16_matrices ? matrix.to(at::kBFloat16) : matrix).to(model_.master());
}

Tensors Walk::weights_of(const SegmentSpec& segment) const {
  Tensors weights;
  for (const int index : segment.parameters) {
    const ParameterSpec& spec = model_.architecture.parameters[index];
    if (&spec == &embedding_ || &spec == &head_) continue;
    const at::Tensor values = parameters_(spec, {0, elements(spec.shape)}).view(spec.shape);
    const bool multiplies = spec.role == Role::Projection;
    weights[spec.name] = (multiplies ? as_factor(values) : values.to(model_.master())).detach();
  }
  return weights;
}

at::Tensor Walk::table_rows(const ParameterSpec& table, Range block) const {
  return parameters_(table, times(block, hidden_)).view({-1, hidden_});
}

Range Walk::words_in(Range block) const {
  const int64_t* first = words_.data_ptr<int64_t>();
  const auto place = [&](int64_t id) { return std::lower_bound(first, first + words_.numel(), id) - first; };
  return {place(block.begin), place(block.end)};
}

void Walk::load_batch() {
  const Workload& workload = model_.workload;
  const std::vector<double>& row_weights = anchors_.row_weights;
  Batch batch = model_.data.rows(step_, {0, workload.batch});
  if (anchors_.edit) anchors_.edit(batch);
  losses_.counted = batch.targets.ne(ignored_target);
  for (int64_t row = 0; row < workload.batch; ++row)
    losses_.row_tokens.push_back(model_.data.loss_tokens(step_, {row, row + 1}));
  const at::Tensor of_rows = row_weights.empty()
                                 ? at::full({workload.batch}, 1 / static_cast<double>(losses_.tokens()), at::kDouble)
                                 : at::tensor(row_weights, at::kDouble);
  const at::Tensor scaled = (of_rows * anchors_.loss_scale).unsqueeze(1).expand_as(batch.targets);
  const at::Tensor weights = losses_.counted * scaled;
  const auto [words, places] = at::_unique(batch.inputs, /*sorted=*/true, /*return_inverse=*/true);
  words_ = words;
  for (const Range& rows : parts_of({0, workload.batch}, model_.setting.chunks.rows)) {
    const auto own = [&](const at::Tensor& all) { return all.narrow(0, rows.begin, rows.size()).reshape({-1, 1}); };
    const at::Tensor zeros = at::zeros({rows.size() * workload.seq_len, 1}, model_.master());
    chunks_.push_back({times(rows, workload.seq_len),
                       own(places).flatten(),
                       own(batch.targets).to(model_.setting.device),
                       own(weights).to(model_.master()),
                       at::full_like(zeros, -INFINITY),
                       zeros,
                       zeros,
                       {step_, times(rows, workload.seq_len), own(batch.positions).flatten().to(model_.setting.device),
                        own(batch.starts).view({rows.size(), -1}).to(model_.setting.device),
                        (own(scaled) * losses_.tokens()).to(model_.master()), &anchors_, &losses_.routings}});
  }
}

void Walk::look_up() {
  const at::Tensor rows = at::empty({words_.numel(), hidden_}, model_.dtypes.master);
  for (const Range& block : blocks_) {
    const Range own = words_in(block);
    if (own.size() == 0) continue;
    rows.narrow(0, own.begin, own.size())
        .copy_(table_rows(embedding_, block).index_select(0, words_.narrow(0, own.begin, own.size()) - block.begin));
  }
  for (const Chunk& chunk : chunks_) write(input_of(0), chunk, rows.index_select(0, chunk.places));
}

void Walk::forward(int segment) {
  const SegmentSpec& spec = model_.architecture.segments[segment];
  model_.setting.progress(fmt::format("step {}, forward through {}", step_, spec.prefix));
  const Tensors weights = weights_of(spec);
  for (const Chunk& chunk : chunks_)
    write(input_of(segment + 1), chunk, model_.segment(spec, weights, read(input_of(segment), chunk), chunk.rows));
  if (spec.kind == SegmentKind::Experts) share_out(losses_.routings.at(spec.prefix));
}

void Walk::share_out(Routing& routing) const {
  const ExpertDims& dims = model_.workload.model.experts;
  const at::Tensor groups =
      anchors_.balanced_with.defined() ? anchors_.balanced_with.unsqueeze(1) : at::zeros({1}, at::kLong);
  const at::Tensor cells = (groups * dims.count + routing.experts).flatten();
  const at::Tensor counts =
      at::bincount(cells, {}, (groups.max().item<int64_t>() + 1) * dims.count).view({-1, dims.count}).to(at::kDouble);
  routing.shares = counts * dims.top_k / counts.sum(1, /*keepdim=*/true).clamp_min(1);
}

void Walk::score() {
  Store all_logits(model_.setting.spill);
  for (const Range& block : blocks_) {
    const at::Tensor table = as_factor(table_rows(head_, block));
    for (Chunk& chunk : chunks_) {
      const at::Tensor logits = model_.logits(read(input_of(segments_), chunk), table);
      if (model_.setting.library_softmax) {
        all_logits.write(fmt::to_string(block.begin), chunks_.back().tokens.end * block.size(),
                         chunk.tokens.begin * block.size(), logits.to(at::kFloat));
      }
      const Columns target(chunk.targets, block);
      chunk.target_logit = at::where(target.inside, logits.gather(1, target.index), chunk.target_logit);
      const at::Tensor largest = at::maximum(chunk.largest_logit, logits.amax(1, /*keepdim=*/true));
      chunk.exponentials = chunk.exponentials * (chunk.largest_logit - largest).exp() +
                           logits.sub_(largest).exp_().sum(1, /*keepdim=*/true);
      chunk.largest_logit = largest;
    }
  }
  std::vector<at::Tensor> losses;
  for (Chunk& chunk : chunks_) {
    if (model_.setting.library_softmax) chunk.exponentials = library_sums(all_logits, chunk);
    const at::Tensor own = chunk.exponentials.log() - (chunk.target_logit - chunk.largest_logit);
    losses.push_back(own.masked_fill(chunk.targets.eq(ignored_target), 0).to(at::kCPU).to(at::kDouble));
  }
  losses_.of_tokens = at::cat(losses).view({model_.workload.batch, -1});
}

/// The kernel needs whole rows. Its largest result in a row is minus the logarithm of its sum.
at::Tensor Walk::library_sums(const Store& logits, const Chunk& chunk) const {
  std::vector<at::Tensor> sums;
  for (const Range& tokens : parts_of(chunk.tokens, 16)) {
    std::vector<at::Tensor> parts;
    for (const Range& block : blocks_)
      parts.push_back(logits.read(fmt::to_string(block.begin), times(tokens, block.size())).view({-1, block.size()}));
    sums.push_back(at::log_softmax(at::cat(parts, 1), 1).amax(1, /*keepdim=*/true).to(at::kDouble).neg_().exp_());
  }
  return at::cat(sums).to(model_.master());
}

/// The products are summed over blocks and chunks in the master dtype and rounded once, as one large product would be.
/// In bf16, rounding each part would make the yardstick depend on the cut, since the parts largely cancel.
void Walk::backward_logits(Range block) {
  model_.setting.progress(fmt::format("step {}, backward through the logits", step_));
  const auto rounded = [&](const at::Tensor& x) { return x.to(model_.dtypes.working).to(model_.dtypes.master); };
  const at::Tensor table = rounded(as_factor(table_rows(head_, block)));
  const bool trains = model_.workload.trains(head_);
  const at::Tensor of_table = trains ? at::zeros_like(table) : at::Tensor();
  for (const Chunk& chunk : chunks_) {
    const at::Tensor normed = read(input_of(segments_), chunk);
    const Columns target(chunk.targets, block);
    at::Tensor of_logits = model_.logits(normed, table).sub_(chunk.largest_logit).exp_().div_(chunk.exponentials);
    of_logits.scatter_(1, target.index, of_logits.gather(1, target.index) - target.inside.to(model_.dtypes.master));
    of_logits = rounded(of_logits.mul_(chunk.weights));
    const at::Tensor sum = block.begin == 0 ? at::zeros_like(normed) : read(gradient_stream, chunk);
    write(gradient_stream, chunk, sum.addmm_(of_logits, table));
    if (trains) of_table.addmm_(of_logits.t(), normed);
  }
  if (!trains) return;
  if (&head_ == &embedding_) {
    store_.write(tied_gradient, elements(head_.shape), block.begin * hidden_, rounded(of_table));
  } else {
    ready_.push_back({&head_, times(block, hidden_), rounded(of_table).flatten()});
  }
}

void Walk::backward(int segment) {
  const SegmentSpec& spec = model_.architecture.segments[segment];
  model_.setting.progress(fmt::format("step {}, backward through {}", step_, spec.prefix));
  const c10::AutoGradMode differentiable(true);
  const Tensors weights = weights_of(spec);
  std::vector<at::Tensor> leaves;
  for (const int index : spec.parameters) {
    const ParameterSpec& parameter = model_.architecture.parameters[index];
    if (!weights.contains(parameter.name) || !model_.workload.trains(parameter)) continue;
    leaves.push_back(weights.at(parameter.name).requires_grad_());
    ready_.push_back({&parameter, {0, leaves.back().numel()}, {}});
  }
  leaves.emplace_back();
  if (segment == 0) of_words_ = at::zeros({words_.numel(), hidden_}, model_.dtypes.master);
  for (const Chunk& chunk : chunks_) {
    leaves.back() = read(input_of(segment), chunk).requires_grad_();
    const std::vector<at::Tensor> gradients = torch::autograd::grad(
        {model_.segment(spec, weights, leaves.back(), chunk.rows)}, leaves, {read(gradient_stream, chunk)},
        /*retain_graph=*/false, /*create_graph=*/false, /*allow_unused=*/true);
    for (size_t i = 0; i < ready_.size(); ++i) {
      at::Tensor& sum = ready_[i].values;
      // An expert may get no token.
      if (!gradients[i].defined() && !sum.defined()) sum = at::zeros({leaves[i].numel()}, model_.master());
      if (!gradients[i].defined()) continue;
      sum = sum.defined() ? sum.add_(gradients[i].reshape({-1})) : gradients[i].contiguous().view({-1});
    }
    if (segment == 0) {
      of_words_.index_add_(0, chunk.places, gradients.back().cpu());
    } else {
      write(gradient_stream, chunk, gradients.back());
    }
  }
}

void Walk::backward_embedding(Range block) {
  if (!model_.workload.trains(embedding_)) return;
  const Range span = times(block, hidden_);
  const at::Tensor gradient =
      store_.has(tied_gradient) ? store_.read(tied_gradient, span) : at::zeros({span.size()}, model_.dtypes.master);
  const Range own = words_in(block);
  gradient.view({-1, hidden_})
      .index_add_(0, words_.narrow(0, own.begin, own.size()) - block.begin, of_words_.narrow(0, own.begin, own.size()));
  ready_.push_back({&embedding_, span, gradient});
}

std::optional<GradientBlock> Walk::next() {
  const size_t blocks = blocks_.size();
  const size_t past_segments = blocks + segments_;
  for (; ready_.empty() && stage_ < past_segments + blocks; ++stage_) {
    if (stage_ < blocks) {
      backward_logits(blocks_[stage_]);
    } else if (stage_ < past_segments) {
      backward(static_cast<int>(past_segments - 1 - stage_));
    } else {
      backward_embedding(blocks_[stage_ - past_segments]);
    }
  }
  if (ready_.empty()) return std::nullopt;
  GradientBlock block = std::move(ready_.front());
  ready_.pop_front();
  if (anchors_.loss_scale != 1) block.values = block.values / anchors_.loss_scale;
  return block;
}

}  // namespace isograd::reference
