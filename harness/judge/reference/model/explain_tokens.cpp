// Mistakes of the layouts that cut sequences or send tokens to experts.

#include <ranges>

#include "harness/judge/reference/model/step.hpp"

namespace isograd::judge::model {
namespace {

/// `by_piece` starts each piece at 0, and not only each rank's first.
void restart_positions(const Layout& layout, const reference::Batch& batch, bool by_piece) {
  for (int index = 0; index < layout.cp; ++index) {
    int64_t first = 0;
    for (const Range& piece : layout.positions(index, batch.inputs.size(1))) {
      batch.positions.narrow(1, piece.begin, piece.size()).copy_(at::arange(first, first + piece.size()));
      first += by_piece ? 0 : piece.size();
    }
  }
}

/// For each token, the number of its rank among those with other tokens, or of its pass there.
at::Tensor pieces_of_batch(const Step& step, bool by_pass) {
  const Layout& layout = step.layout();
  const Workload& workload = step.subject.c.workload;
  const at::Tensor numbers = at::empty({workload.batch, workload.seq_len}, at::kLong);
  const int passes = by_pass ? layout.passes() : 1;
  for (int piece = 0; piece < layout.token_parts() * passes; ++piece) {
    const Range rows =
        Range{0, workload.batch}.part(piece / passes / layout.cp, layout.dp()).part(piece % passes, passes);
    numbers.narrow(0, rows.begin, rows.size())
        .index_fill_(1, reference::indices_of(layout.positions(piece / passes % layout.cp, workload.seq_len)), piece);
  }
  return numbers.flatten();
}

}  // namespace

std::vector<Mistake> forward_mistakes(const Step& step) {
  std::vector<Mistake> mistakes;
  const Layout& layout = step.layout();
  if (!step.subject.model.dims.has_attention()) return mistakes;
  const auto add = [&](Code code, std::string message, std::function<void(reference::Batch&)> edit) {
    mistakes.emplace_back(code, std::move(message), step.anchors).anchors.edit = std::move(edit);
  };
  for (const bool by_piece : layout.cp > 1 ? std::vector{true, false} : std::vector<bool>{}) {
    add(Code::WrongPositions,
        fmt::format(
            "positions that start at 0 in each {} of the sequence, which {} {} ranks cut. Make them before the cut",
            by_piece ? "piece" : "rank's part", layout.cp, spec_of(Axis::Cp).name),
        [&layout, by_piece](reference::Batch& batch) { restart_positions(layout, batch, by_piece); });
  }
  if (step.subject.c.workload.packing) {
    add(Code::DocumentLeak,
        "attention across the boundaries of the packed documents. Their mask is probably lost where the rows are cut",
        [](reference::Batch& batch) { batch.starts.zero_(); });
  }
  return mistakes;
}

std::vector<Mistake> balance_mistakes(const Step& step) {
  std::vector<Mistake> mistakes;
  const Layout& layout = step.layout();
  for (const bool by_pass : {false, true}) {
    const int pieces = layout.token_parts() * (by_pass ? layout.passes() : 1);
    if (!step.subject.c.workload.balances() || (by_pass ? layout.passes() : pieces) == 1) continue;
    mistakes
        .emplace_back(Code::LocalBalance,
                      fmt::format("a balancing loss in which each of {} {} counts only its own tokens. Sum the "
                                  "experts' counts over the whole batch",
                                  pieces, by_pass ? "micro-batches" : "ranks"),
                      step.anchors)
        .anchors.balanced_with = pieces_of_batch(step, by_pass);
  }
  return mistakes;
}

std::optional<Finding> explain_routing(const Step& step, const std::string& prefix, double tolerance) {
  for (const Mistake& mistake : forward_mistakes(step)) {
    const Losses other = reference::Walk::losses_of(step.rerun.oracle, step.parameters, step.index, mistake.anchors);
    if (other.routings.at(prefix).regrets.max().item<double>() <= tolerance)
      return finding_of({mistake.code, step.index},
                        "at step {}, the experts of {} are those that one device chooses with {}.", step.index, prefix,
                        mistake.message);
  }
  return std::nullopt;
}

Finding locate_in_backward(const Step& step, const Finding& general) {
  if (general.code != Code::GradientMismatch || general.tensors.size() < 2) return general;
  const Architecture& model = step.subject.model;
  const std::set<std::string> failing(general.tensors.begin(), general.tensors.end());
  const auto is_off = [&](int index) { return failing.contains(model.parameters[index].name); };
  // A tied embedding is the head's too, but takes on any error of the way back.
  const auto has_error = [&](const SegmentSpec& segment) {
    return std::ranges::any_of(segment.parameters, [&](int index) { return index > 0 && is_off(index); });
  };
  const auto segment = std::ranges::find_if(std::views::reverse(model.segments), has_error);
  if (segment.base() == model.segments.begin()) return general;
  const auto any_off = [&](auto wanted) {
    return std::ranges::any_of(segment->parameters,
                               [&](int index) { return is_off(index) && wanted(model.parameters[index]); });
  };
  const auto is_right = [&](const char* leaf) {
    const std::string name = segment->prefix + leaf;
    return !failing.contains(name) && step.subject.c.workload.trains(step.subject.parameter(name));
  };
  const auto placed = [&](Code code, const std::string& cause) {
    return Finding{code,
                   fmt::format("{} of {} gradients differ from the reference's at step {}. The loss is right, and "
                               "backward first goes wrong in {}. {}",
                               failing.size(), step.evidence.names.size(), step.index, segment->prefix, cause),
                   general.ranks, general.tensors, step.index};
  };
  const bool has_projection_off = any_off([](const ParameterSpec& spec) { return spec.role == Role::Projection; });
  const Layout& layout = step.layout();
  if (segment->kind == SegmentKind::Attention && layout.cp > 1 && has_projection_off && is_right(".out.weight")) {
    return placed(
        Code::AttentionGradient,
        fmt::format(
            "Its output projection's gradient is right, so the fault is in attention's own backward pass across the {} "
            "{} ranks: {}.",
            layout.cp, spec_of(Axis::Cp).name,
            layout.ring
                ? "a turn of the ring probably uses the wrong keys and values, or their gradients do not come home"
                : "in the all-to-all over its heads"));
  }
  if (segment->kind != SegmentKind::Experts || has_projection_off) return general;
  if (failing.contains(segment->prefix + ".router.weight"))
    return placed(Code::RouterGradient,
                  "Its experts' gradients are right and its router's is not, so the routing weights are probably "
                  "detached, or travel without their gradient.");
  if (layout.ep == 1 || !is_right(".router.weight")) return general;
  return placed(
      Code::DispatchGradient,
      fmt::format(
          "Its experts' and its router's gradients are right, and that of its input is not. So contributions are lost "
          "on the way back from the {} {} ranks' experts, as when backward slices where it should sum.",
          layout.ep, expert_key));
}

}  // namespace isograd::judge::model
