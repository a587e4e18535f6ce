#include "harness/judge/reference/model/step.hpp"

namespace isograd::judge::model {
namespace {

/// In 16 bits, the balancing loss's gradient is too small to show wrong counts.
bool check_counts(const Step& step, const std::string& prefix, const at::Tensor& counts, Ledger& ledger) {
  std::vector<int> ranks;
  int64_t counted = 0;
  for (const auto& [rank, file] : step.choices.files) {
    if (file.find("counts/" + prefix) == nullptr) continue;
    const at::Tensor own = read_choice(file, "counts/" + prefix, at::kLong, {counts.size(0)});
    if (own.equal(counts)) continue;
    if (ranks.empty()) counted = own.sum().item<int64_t>();
    ranks.push_back(rank);
  }
  return ranks.empty() ||
         ledger.reject(
             "routing",
             finding_of(
                 {Code::LocalBalance, step.index, ranks, {prefix + ".router.weight"}},
                 "at step {}, the balancing loss of {} has other counts of tokens than the whole batch's, on {}: rank "
                 "{} counts {} of the {} choices. Sum the experts' counts over all ranks and micro-batches.",
                 step.index, prefix, numbered("rank", ranks), ranks.front(), counted, counts.sum().item<int64_t>()));
}

void note_load(const Step& step, const std::string& prefix, const at::Tensor& counts, Verdict& verdict) {
  const int64_t count = counts.size(0);
  auto load = std::ranges::find(verdict.experts, prefix, &ExpertLoad::layer);
  if (load == verdict.experts.end()) load = verdict.experts.insert(load, {prefix, std::vector<double>(count)});
  for (int64_t expert = 0; expert < count; ++expert)
    load->tokens[expert] += (counts[expert].item<double>() - load->tokens[expert]) / (step.index + 1);
}

}  // namespace

std::set<std::string> unused_experts(const Step& step) {
  std::set<std::string> names;
  for (const SegmentSpec& segment : step.subject.model.segments) {
    if (!step.oracle.routings.contains(segment.prefix)) continue;
    const at::Tensor shares = step.oracle.routings.at(segment.prefix).shares.sum(0);
    for (const int index : segment.parameters) {
      const ParameterSpec& spec = step.subject.model.parameters[index];
      if (spec.expert >= 0 && shares[spec.expert].item<double>() == 0) names.insert(spec.name);
    }
  }
  return names;
}

bool check_routing(const Step& step, Ledger& ledger) {
  if (const auto& dispute = step.choices.dispute) {
    return ledger.reject("routing",
                         finding_of({Code::RoutingMismatch, step.index, listed(dispute->second)},
                                    "at step {}, {} have the same token, but choose different experts for it in {}.",
                                    step.index, numbered("rank", listed(dispute->second)), dispute->first));
  }
  for (const SegmentSpec& segment : step.subject.model.segments) {
    if (segment.kind != SegmentKind::Experts) continue;
    const at::Tensor& chosen = step.choices.anchors.experts.at(segment.prefix);
    if (chosen.min().item<int64_t>() < 0)
      throw trace::Damaged("no rank gives the experts of some tokens in {}", segment.prefix);
    const at::Tensor counts = at::bincount(chosen.flatten(), {}, step.subject.model.dims.experts.count);
    note_load(step, segment.prefix, counts, ledger.verdict);
    if (!check_counts(step, segment.prefix, counts, ledger)) return false;
    const at::Tensor& regrets = step.oracle.routings.at(segment.prefix).regrets;
    const double tolerance =
        routing_tolerance(step.precision(), regrets, step.baseline.routings.at(segment.prefix).regrets);
    const at::Tensor is_closed = chosen.ge(step.subject.model.dims.open_experts(segment.layer, step.index)).any(1);
    const at::Tensor used = regrets.clamp_min(0).div_(tolerance).masked_fill_(is_closed, INFINITY);
    const std::string router = segment.prefix + ".router.weight";
    if (ledger.score("routing", used.max().item<double>(), step.index, router)) continue;
    if (const std::optional<Finding> cause = explain_routing(step, segment.prefix, tolerance))
      return ledger.reject("routing", *cause);
    return ledger.reject(
        "routing",
        finding_of({Code::RoutingMismatch, step.index, {}, {router}},
                   "at step {}, {} of {} tokens in {} go to an expert that one device's logits put up to {} behind "
                   "another, where rounding explains {}. The router's input is wrong, or its choice of the top {}.",
                   step.index, used.gt(1).sum().item<int64_t>(), used.numel(), segment.prefix,
                   significant(regrets.max().item<double>(), 2), significant(tolerance, 2), chosen.size(1)));
  }
  return true;
}

}  // namespace isograd::judge::model
