#include "harness/judge/budget.hpp"

#include "harness/support/error.hpp"
#include "harness/support/system.hpp"

namespace isograd {
namespace {

constexpr int64_t megabyte = 1 << 20;
/// A judge with a CPU LibTorch, and the slices that it compares.
constexpr int64_t process_bytes = 175 * megabyte;
/// CUDA's context and cuBLAS's workspace.
constexpr int64_t context_bytes = 1024 * megabyte;

/// Counts the values that a walk through the model holds at once, by following reference/walk.cpp.
class WalkModel {
 public:
  explicit WalkModel(const Workload& workload) : workload_(workload), dims_(workload.model), model_(dims_) {}

  /// What autograd keeps of one row in a segment, and what backward adds to that at most.
  int64_t row_values(SegmentKind kind) const {
    const int64_t kv = dims_.kv_heads * dims_.head_dim();
    const int64_t mixing = 5 * dims_.attention_width() + 4 * kv;
    const ExpertDims& experts = dims_.experts;
    const int64_t routed = experts.top_k * (6 * dims_.ffn + 3 * dims_.hidden) + 6 * experts.shared_ffn;
    const int64_t dense = (dims_.is_llama() ? 6 : 3) * (dims_.has_experts() ? experts.dense_ffn : dims_.ffn);
    const int64_t inner = kind == SegmentKind::Attention ? mixing : std::max(routed, dense);
    return workload_.seq_len * (5 * dims_.hidden + inner);
  }

  /// The scores of one query in one row: the probabilities, their gradient and the scores' gradient.
  int64_t score_values() const { return dims_.has_attention() ? 3 * dims_.heads * workload_.seq_len : 0; }

  /// For one row of the vocabulary: its weights, their gradient, and its logits.
  int64_t word_values(int64_t rows) const { return 2 * dims_.hidden + rows * workload_.seq_len; }

  /// The oracle's segment, or the baseline's beside the gradients that the oracle has just given.
  int64_t peak_bytes(const Chunks& chunks, bool scores) const {
    // A bf16 baseline keeps rounded copies beside its fp32 ones.
    const auto with_baseline = [&](int64_t own, int64_t given) {
      return std::max(own, given + own * (is_mixed(workload_.precision) ? 8 : 5) / 10);
    };
    const int64_t block = chunks.vocabulary * dims_.hidden;
    const int64_t head =
        chunks.vocabulary * word_values(chunks.rows) + 2 * chunks.rows * workload_.seq_len * dims_.hidden;
    int64_t values = with_baseline(head, dims_.tied ? 0 : block);
    for (const SegmentSpec& segment : model_.segments) {
      if (segment.kind == SegmentKind::Embedding || segment.kind == SegmentKind::Head) continue;
      int64_t weights = 0;
      for (const int index : segment.parameters) weights += elements(model_.parameters[index].shape);
      const bool attends = scores && segment.kind == SegmentKind::Attention;
      const int64_t own = weights * (chunks.rows < workload_.batch ? 3 : 2) +
                          chunks.rows * (row_values(segment.kind) + (attends ? chunks.queries * score_values() : 0));
      values = std::max(values, with_baseline(own, weights));
    }
    return 8 * values;
  }

  /// Every segment's input, the gradient between segments, and a tied head's gradient.
  int64_t stored_values() const {
    const int64_t streams = std::ssize(model_.segments) + 2;
    return (streams * workload_.batch * workload_.seq_len + (dims_.tied ? dims_.vocab : 0)) * dims_.hidden;
  }

  /// The rows of the embedding that a batch looks up, or their gradients.
  int64_t looked_up_values() const { return std::min(dims_.vocab, workload_.batch * workload_.seq_len) * dims_.hidden; }

 private:
  const Workload& workload_;
  const ModelDims& dims_;
  Architecture model_;
};

struct Counts {
  int64_t all = 0;
  int64_t trained = 0;
  int64_t traced = 0;  ///< The gradients' values in a step of the trace.
};

Counts count_values(const Case& c) {
  Counts counts;
  const int64_t pieces = c.layout.pieces_of_a_matrix();
  const Architecture model(c.workload.model);
  for (const ParameterSpec& spec : model.parameters) {
    const int64_t size = elements(spec.shape);
    counts.all += size;
    if (!c.workload.trains(spec)) continue;
    counts.trained += size;
    counts.traced += c.sketches(spec) ? size / 256 + int64_t{2} * 4096 * pieces : size;
  }
  return counts;
}

/// In one step of the trace: the routers' choices, and fp8's operands and weights.
int64_t choice_bytes(const Case& c) {
  const Architecture model(c.workload.model);
  const int64_t top_k = model.dims.experts.top_k;
  const int64_t tokens = c.workload.batch * c.workload.seq_len;
  int64_t bytes = 8 * tokens * top_k * model.expert_layers() * c.layout.tp;
  for (const ParameterSpec& spec : model.parameters) {
    if (!c.workload.quantises(spec)) continue;
    bytes += elements(spec.shape) * c.layout.token_parts() / (spec.expert < 0 ? 1 : c.layout.ep);
    // Each tp rank writes the operand that is not split. The first expert stands for each of a token's.
    const int64_t widths = spec.shape[spec.split_dim] + (spec.shape[1 - spec.split_dim] + 24) * c.layout.tp;
    if (spec.expert <= 0) bytes += tokens * widths * (spec.expert == 0 ? top_k : 1);
  }
  return bytes;
}

/// The largest chunks whose activations take about `budget` bytes.
Chunks chunks_within(const Workload& workload, const WalkModel& walk, int64_t budget) {
  const auto fitting = [&](int64_t values, int64_t most) {
    const int64_t size = std::clamp<int64_t>(budget / 8 / std::max<int64_t>(values, 1), 1, most);
    // Equal parts, not full ones and a sliver.
    return round_up(most, round_up(most, size) / size) / (round_up(most, size) / size);
  };
  const int64_t row = std::max(walk.row_values(SegmentKind::FeedForward),
                               workload.model.has_attention() ? walk.row_values(SegmentKind::Attention) : 0);
  const int64_t rows = fitting(row, workload.batch);
  return {rows, fitting(rows * walk.score_values(), workload.seq_len),
          fitting(walk.word_values(rows), workload.model.vocab)};
}

JudgePlan plan_with(const Case& c, const JudgeRoom& room, int64_t budget, int64_t kept) {
  const Workload& workload = c.workload;
  const WalkModel walk(workload);
  // The CPU shares no silicon or library with a GPU, so it is the better oracle wherever it is quick enough.
  const double flops = Architecture(workload.model).flops_per_token(workload.seq_len) *
                       static_cast<double>(workload.batch * workload.seq_len);
  JudgePlan plan{chunks_within(workload, walk, budget), room.device_bytes > 0 && flops >= 1e12, kept};
  // In fp64 only the CPU has an attention kernel that keeps no scores.
  const int64_t computing =
      walk.peak_bytes(plan.chunks, plan.oracle_on_device || workload.packing || plan.chunks.queries < workload.seq_len);
  // A block of weights passes through the host in fp32, and the baseline is half the size of the oracle.
  plan.host_bytes =
      process_bytes + std::max(12 * (walk.looked_up_values() + plan.chunks.vocabulary * workload.model.hidden),
                               plan.oracle_on_device ? computing / 4 : computing);
  if (room.device_bytes > 0) plan.device_bytes = context_bytes + (plan.oracle_on_device ? computing : computing / 2);

  // The stores of a judged step, and then those of one device training on its own.
  const Counts counts = count_values(c);
  const int64_t moments = 8 * int64_t{workload.optimizer.state_tensors()};
  const int64_t stored = 8 * walk.stored_values();
  int64_t most_kept = 0;
  for (const Shape& stores : {Shape{stored, stored / 2, moments * counts.traced},
                              Shape{stored, 16 * counts.trained, moments * counts.trained}}) {
    int64_t held = 0;
    for (const int64_t bytes : stores) held += std::min(bytes, kept);
    // The moments, which come last, do not exist before the first walk has ended.
    most_kept = std::max(most_kept, held - (c.steps > 1 ? 0 : std::min(stores.back(), kept)));
    plan.disk_bytes = std::max(plan.disk_bytes, std::reduce(stores.begin(), stores.end()) - held);
  }
  // Another engine's rerun keeps its logits for a moment, to give LibTorch's softmax whole rows.
  const int64_t logits = 4 * workload.batch * workload.seq_len * workload.model.vocab;
  if (c.may_have_lossy_softmax(room.device_bytes == 0) && logits > kept) plan.disk_bytes += logits;
  plan.host_bytes += most_kept;
  return plan;
}

}  // namespace

JudgePlan plan_judge(const Case& c, const JudgeRoom& room) {
  // A GPU needs large chunks to be busy. On a CPU, larger ones than this gain nothing.
  const bool on_device = plan_with(c, room, megabyte, 0).oracle_on_device;
  int64_t budget = on_device ? room.device_bytes / 8 : 256 * megabyte;
  int64_t kept = 32 * megabyte;
  // A quarter is left for the allocator's waste, and for the diagnosis, which can run two oracles side by side.
  const auto fits = [&](const JudgePlan& plan) {
    return plan.host_bytes <= room.host_bytes / 4 * 3 && plan.device_bytes <= room.device_bytes / 4 * 3;
  };
  JudgePlan plan = plan_with(c, room, budget, kept);
  while (!fits(plan) && budget > megabyte / 16) plan = plan_with(c, room, budget /= 2, kept /= 4);
  // Memory makes up for a small disk, as far as it goes.
  while (plan.disk_bytes > std::max<int64_t>(room.disk_bytes, 0)) {
    const JudgePlan roomier = plan_with(c, room, budget, kept += kept / 4 + megabyte);
    if (!fits(roomier)) break;
    plan = roomier;
  }
  return plan;
}

std::optional<std::string> judge_obstacle(const Case& c, JudgeRoom room, const std::string& gpu,
                                          const fs::path& folder) {
  const auto lack = [](const std::string& who, int64_t needed, const std::string& what, int64_t had) {
    return fmt::format("{} about {} {} has {}", who, format_bytes(static_cast<double>(needed)), what,
                       format_bytes(static_cast<double>(had)));
  };
  const auto free_in = [](const fs::path& path) { return static_cast<int64_t>(fs::space(path).available); };
  const fs::path spill = spill_folder(folder);
  if (!fs::is_directory(spill))
    refuse("ISOGRAD_SCRATCH is {}, which is not a folder; make it first", quote(spill.string()));
  const int64_t trace = trace_bytes(c);
  room.disk_bytes = free_in(spill) - (spill == folder ? trace : 0);
  const JudgePlan plan = plan_judge(c, room);
  if (plan.host_bytes > room.host_bytes)
    return lack("its judge needs", plan.host_bytes, "of memory, and this machine", room.host_bytes);
  if (plan.device_bytes > room.device_bytes)
    return lack("its judge needs", plan.device_bytes, "on a GPU, and " + gpu, room.device_bytes);
  if (trace > free_in(folder))
    return lack("its trace takes", trace, "of disk, and the output folder", free_in(folder)) +
           " free; use another --out, or fewer --steps";
  if (plan.disk_bytes <= room.disk_bytes) return std::nullopt;
  return lack("its judge spills", plan.disk_bytes, "to disk, and " + quote(spill.string()), room.disk_bytes) +
         " free beside the trace; set ISOGRAD_SCRATCH to a folder with more";
}

int64_t trace_bytes(const Case& c) {
  const Counts counts = count_values(c);
  const int64_t saved = c.resume_from ? counts.all + c.workload.optimizer.state_tensors() * counts.trained : 0;
  return master_bytes(c.workload.precision) *
             (c.steps * (counts.all + counts.traced) + (c.sketch ? 0 : counts.all) + saved) +
         c.steps * choice_bytes(c);
}

fs::path spill_folder(const fs::path& usual) { return environment_variable("ISOGRAD_SCRATCH").value_or(usual); }

}  // namespace isograd
