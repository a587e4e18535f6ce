// A script's clipping and update.

#include "harness/judge/reference/script/checks.hpp"
#include "harness/support/slices.hpp"

namespace isograd::judge::script {
namespace {

double eps_of(const RunStep& run, const char* kind, const std::string& name) {
  const std::string key = piece_key(kind, name);
  if (!run.pieces.entries().contains(key)) return fp64_eps;
  const at::ScalarType dtype = run.pieces.dtype(key);
  if (dtype == at::kDouble || dtype == at::kFloat) return dtype == at::kDouble ? fp64_eps : fp32_eps;
  return dtype == at::kHalf ? fp16_eps : bf16_eps;
}

/// What one process made of the parallel run's gradient by clipping it.
at::Tensor clipped_alone(const Step& step, const std::string& name, Range span) {
  return step.plain.pieces.read(piece_key(applied_kind, name), span, &step.parallel.pieces).to(at::kDouble);
}

/// Some elements of the update that one process made, or all of them.
struct Update {
  UpdateSummary whole;
  std::optional<at::Tensor> places;
  at::Tensor moves;
};

Update update_of(const RunStep& run, const RunStep& plain, const std::string& name) {
  const std::string key = piece_key(update_kind, name);
  const std::vector<UpdateSummary> summaries = plain.summaries<UpdateSummary>(update_kind, name);
  if (summaries.empty()) {
    const at::Tensor moves = run.tensor(update_kind, name).flatten();
    return {{moves.abs().max().item<double>(), l2(moves)}, std::nullopt, moves};
  }
  Update update;
  for (const UpdateSummary& part : summaries) {
    raise_to(update.whole.longest, part.longest);
    update.whole.norm = std::hypot(update.whole.norm, part.norm);
    update.whole.error = std::hypot(update.whole.error, part.error);
  }
  std::vector<at::Tensor> places;
  std::vector<at::Tensor> moves;
  const auto& [shape, parts] = plain.pieces.entries().at(key);
  for (const trace::Part& part : parts) {
    places.push_back(trace::places_of(plain.pieces.beside("places", key, part.holders.front()), part.region, shape));
    moves.push_back(run.pieces.beside("moves", key, part.holders.front()).to(at::kDouble));
    if (moves.back().numel() != places.back().numel())
      throw trace::Damaged("{} has more or fewer moves than places", printable(key));
  }
  update.places = at::cat(places);
  update.moves = at::cat(moves);
  return update;
}

/// The norm by which a rank would have had to clip, for its gradients to shrink as they did.
double implied_norm(const Step& step, const std::string& name, double right) {
  const at::Tensor gradient = step.parallel.tensor(trace::gradient_kind, name);
  return right * inner_product(clipped_alone(step, name, {0, gradient.numel()}), gradient) /
         inner_product(step.parallel.tensor(applied_kind, name), gradient);
}

std::string differing_settings(const Step& step, const std::string& name) {
  const auto& rights = step.plain.records.front().settings;
  Names differences;
  for (const Record& record : step.parallel.records) {
    if (!record.settings.contains(name) || !rights.contains(name) || !differences.empty()) continue;
    for (const auto& item : record.settings.at(name).items()) {
      const Json right = rights.at(name).value(item.key(), Json());
      if (right != item.value())
        differences.push_back(fmt::format("{} is {} in the parallel run and {} in one process", item.key(),
                                          dump(item.value()), dump(right)));
    }
  }
  return printable(join(differences, "; "));
}

}  // namespace

std::optional<ClipRule> clip_rule(const Step& step, const Evidence& evidence) {
  const std::optional<trace::Clipping>& right = step.plain.pieces.manifests().back().clipping;
  Names clipped = step.plain.names(applied_kind);
  // A framework that clips inside its update shows only the norm.
  if (clipped.empty() && right) clipped = evidence.names;
  if (clipped.empty()) return std::nullopt;
  const double eps = eps_of(step.parallel, trace::gradient_kind, clipped.front());
  // Both runs have PyTorch's error in their norms, and a larger one where parameters are joined into a flat tensor.
  const double flat = std::ranges::max_element(step.parallel.records, {}, &Record::norm_error)->norm_error +
                      step.plain.records.front().norm_error;
  return ClipRule{right ? std::optional(right->norm) : std::nullopt,
                  norm_tolerance(eps) + 2 * flat +
                      2 * norm_allowance(evidence, eps < fp32_eps ? Precision::Fp64 : Precision::Fp32)};
}

std::map<int, double> misclipped(const Step& step, double norm, double tolerance, Ledger& ledger) {
  std::map<int, double> wrong;
  for (const std::string& name : step.plain.names(applied_kind)) {
    const Range whole{0, elements(step.plain.shape(name))};
    double error = 0;
    double size = 0;
    for (const Range& span : slices_of(whole)) {
      const at::Tensor expected = clipped_alone(step, name, span);
      error = std::hypot(error, l2(step.parallel.read(applied_kind, name, span) - expected));
      size = std::hypot(size, l2(expected));
    }
    if (ledger.score("grad_norm", share(error, tolerance * size), step.index, name)) continue;
    std::set<int> ranks;
    add_holders(ranks, step.parallel.pieces, parameter_key(name),
                step.parallel.read(applied_kind, name, whole).ne(clipped_alone(step, name, whole)));
    for (const int rank : ranks) wrong.try_emplace(rank, implied_norm(step, name, norm));
  }
  return wrong;
}

std::optional<Finding> find_hidden_scale(const Step& step) {
  const std::optional<double> theirs = step.parallel.records.front().factor_by_hand;
  const std::optional<double> own = step.plain.records.front().factor_by_hand;
  if (!theirs || !own) return std::nullopt;
  const double ratio = *own / *theirs;
  const std::optional<std::string> degree = step.partitioning().degree_named(std::max(ratio, 1 / ratio));
  if (!degree) return std::nullopt;
  return finding_of({Code::GradientScale, step.index},
                    "before the script clips them by hand, the gradients are {} times one process's at step {}, which "
                    "clipping hides. {} is {}, so they were probably {}.",
                    fixed(ratio, 3), step.index, fixed(std::max(ratio, 1 / ratio), 0), *degree,
                    ratio > 1 ? "summed over it, not averaged" : "divided by it once too often");
}

UpdateError update_error(const Step& step, const RunStep& next, const std::string& name) {
  const std::string key = parameter_key(name);
  if (!next.has(trace::parameter_kind, name)) throw trace::Damaged("no rank has {} after the step", printable(key));
  const Update right = update_of(step.plain, step.plain, name);
  const at::Tensor all_before = step.parallel.pieces.assemble(key).flatten();
  const auto chosen = [&](const at::Tensor& all) {
    return (right.places ? all.index_select(0, *right.places) : all).to(at::kDouble);
  };
  const at::Tensor before = chosen(all_before);
  const at::Tensor errors = (chosen(next.pieces.read(key, {0, all_before.numel()})) - before - right.moves).abs_();
  UpdateError error;
  // In 16 bits an update is about one rounding of its parameter, so only a whole tensor's can be judged.
  if (const double eps = eps_of(step.parallel, trace::parameter_kind, name); eps > fp32_eps) {
    double size = right.whole.error;
    raise_to(size, l2(errors));
    error.used = coarse_update_share(size, right.whole.norm, all_before.abs().max().item<double>(), eps);
    add_holders(error.ranks, next.pieces, key);
  } else {
    std::vector<at::Tensor> nudged;
    for (const RunStep& run : step.nudged) nudged.push_back(update_of(run, step.plain, name).moves);
    const at::Tensor used = update_shares(errors, before, right.moves, right.whole.longest, nudged, eps);
    error.used = used.max().item<double>();
    if (error.used <= 1) return error;
    at::Tensor marked = used.le(1).logical_not();
    if (right.places) marked = at::zeros({all_before.numel()}, at::kBool).index_copy_(0, *right.places, marked);
    add_holders(error.ranks, next.pieces, key, marked);
  }
  return error;
}

std::string cause_of_update(const Step& step, const RunStep& next, const std::string& name) {
  if (const std::string settings = differing_settings(step, name); !settings.empty())
    return fmt::format("For {}, {}.", printable(name), settings);
  const double moved = l2(next.tensor(trace::parameter_kind, name) - step.parallel.tensor(trace::parameter_kind, name));
  if (moved == 0) return fmt::format("{} does not change at all.", printable(name));
  const std::string factor = significant(share(moved, update_of(step.plain, step.plain, name).whole.norm));
  if (step.plain.records.front().settings.empty()) {
    return fmt::format(
        "{} moves {} times as far. Suspect a learning rate that depends on the number of devices, or a norm that the "
        "optimizer takes of one device's shards alone.",
        printable(name), factor);
  }
  return fmt::format(
      "The optimizer's settings are the same, and {} moves {} times as far, so suspect its state, or what changes "
      "parameters after the step.",
      printable(name), factor);
}

}  // namespace isograd::judge::script
