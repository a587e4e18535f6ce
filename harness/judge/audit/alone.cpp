// What each rank's record shows by itself.

#include "harness/judge/diagnosis/alone.hpp"

#include "harness/judge/audit/checks.hpp"
#include "harness/judge/tolerance.hpp"

namespace isograd::judge::audit {
namespace {

bool is_finite(const Sums& sums) { return sums.empty() || std::isfinite(sums.at(signs)); }

bool has_non_finite_source(const StepRecord& record) {
  return std::ranges::any_of(record.sources, [](const Source& source) { return !is_finite(source.sums); });
}

/// The names whose sums are not finite on some rank, and those ranks.
Sighting non_finite(const Step& step, Sums Piece::* moment) {
  Sighting seen{Code::NonFinite, step.index};
  std::set<std::string> known;
  seen.ranks = step.ranks_with([&](const StepRecord& record) {
    bool has_any = false;
    for (const Piece& piece : record.pieces) {
      // A frozen mask may hold infinity on purpose.
      if (piece.is_frozen || is_finite(piece.*moment)) continue;
      has_any = true;
      if (known.insert(piece.name).second) seen.tensors.push_back(piece.name);
    }
    return has_any;
  });
  return seen;
}

std::string origin_of_non_finite(const Step& step) {
  const std::vector<int> ranks = step.ranks_with(has_non_finite_source);
  if (ranks.empty()) return "No rank's own backward pass made them, so look at what reduces or clips them.";
  const bool of_loss = step.any([](const StepRecord& record) { return !std::isfinite(record.loss); });
  return fmt::format("They come from the {} of {}: torch.autograd.detect_anomaly() names the operation.",
                     of_loss ? "loss" : "backward pass", numbered("rank", ranks));
}

void check_moves(const Step& step, Book& book) {
  for (const auto& [rank, record] : step.records) {
    if (record.unknown_rule)
      book.explain("update", fmt::format("the rule of {} is not one of PyTorch's element-wise ones",
                                         printable(*record.unknown_rule)));
    for (const Move& one : record.updates) {
      const double used = share(std::abs(one.move - one.right_move), move_tolerance(one.eps, one.value, one.longest));
      if (book.score("update", used, step.index, one.name)) continue;
      book.report(
          "update",
          finding_of({Code::UpdateMismatch, step.index, {rank}, {one.name}},
                     "at step {}, an element of {} moves by {} on rank {}, where its optimizer's rule "
                     "gives {}. Suspect the optimizer's kernel, a hook on it, or the device.",
                     step.index, printable(one.name), significant(one.move), rank, significant(one.right_move)));
    }
  }
}

/// An optimizer counts each step once, and keeps its count.
void check_counts(const Step& step, Recollection& past, Book& book) {
  constexpr size_t kept = 4;
  for (const auto& [rank, record] : step.records) {
    std::map<std::string, double> counts;
    for (const Piece& piece : record.pieces) {
      if (piece.count && counts.size() < kept) counts[piece.name] = *piece.count;
    }
    const auto [then, earlier] = std::exchange(past.counts[rank], {step.index, counts});
    for (const auto& [name, count] : counts) {
      if (!earlier.contains(name) || then >= step.index || count - earlier.at(name) <= step.index - then) continue;
      book.report("update", finding_of({Code::UpdateMismatch, step.index, {rank}, {name}},
                                       "the optimizer has counted {:g} updates of {} in the {} before step {}, so it "
                                       "steps more than once on the same gradients.",
                                       count - earlier.at(name), printable(name), count_of(step.index - then, "step"),
                                       step.index));
    }
  }
  const std::vector<int> fresh = step.ranks_with([&](const StepRecord& record) {
    return step.index > 0 && !record.updates.empty() && record.groups.front().contains("betas") &&
           std::ranges::none_of(record.pieces, [](const Piece& piece) { return piece.count > 0; });
  });
  // Two models that take turns each start with none.
  if (book.persists("no state", !fresh.empty() && past.counts.at(fresh.front()).first > 1))
    book.report("update", finding_of({Code::UpdateMismatch, step.index, fresh},
                                     "the optimizer has no state at step {}, and had none at the last checked step "
                                     "either. It is probably made anew inside the loop.",
                                     step.index));
}

}  // namespace

bool check_finite(const Step& step, Book& book) {
  // By then a scaler has halved its scale 32 times more often than it has doubled it.
  constexpr double least_scale = 0x1p-16;
  const std::vector<int> stuck =
      step.ranks_with([](const StepRecord& r) { return r.is_skipped && r.loss_scale.value_or(1) < least_scale; });
  if (!stuck.empty()) {
    return book.report("finite",
                       finding_of({Code::NonFinite, step.index, stuck},
                                  "the loss scaler still skips step {} at a scale of {}, so the gradients are "
                                  "NaN or infinite at any scale. Look for that in the loss.",
                                  step.index, significant(step.records.at(stuck.front()).loss_scale.value_or(0))));
  }
  if (const Sighting seen = non_finite(step, &Piece::parameter); !seen.ranks.empty()) {
    book.report("finite", finding_of(seen,
                                     "{} hold NaN or infinity before step {} on {} ({}). An earlier step has put them "
                                     "there, or they were never initialised.",
                                     count_of(std::ssize(seen.tensors), "weight"), step.index,
                                     numbered("rank", seen.ranks), printable(some_of(seen.tensors))));
    return false;
  }
  if (const Sighting seen = non_finite(step, &Piece::applied); !seen.ranks.empty()) {
    book.report("finite", finding_of(seen, "{} hold NaN or infinity at step {} ({}), and the optimizer gets them. {}",
                                     count_of(std::ssize(seen.tensors), "gradient"), step.index,
                                     printable(some_of(seen.tensors)), origin_of_non_finite(step)));
    return false;
  }
  const std::vector<int> ranks =
      step.ranks_with([](const StepRecord& r) { return r.is_taken && !r.is_skipped && !std::isfinite(r.loss); });
  if (book.persists("loss", !ranks.empty()))
    book.report("finite", finding_of({Code::NonFinite, step.index, ranks},
                                     "the loss of {} is NaN or infinite at step {}, though its gradients are not.",
                                     numbered("rank", ranks), step.index));
  if (step.any([](const StepRecord& record) { return record.is_taken && !record.pieces.empty(); }))
    book.score("finite", 0, step.index);
  // A script may mend its own gradients, and then their sources say nothing.
  return !step.any(has_non_finite_source);
}

void check_optimizers(const Step& step, Book& book) {
  if (const std::vector<int> ranks = step.ranks_with(&StepRecord::unused_by_model); !ranks.empty()) {
    book.report("update",
                stale_optimizer(step.index, ranks, step.records.at(ranks.front()).unused_by_model.value_or("")));
    return;
  }
  if (const std::vector<int> ranks = step.ranks_with(&StepRecord::clipped_at_scale); !ranks.empty())
    book.report("clipping", clipped_before_unscaling(step.index, ranks,
                                                     step.records.at(ranks.front()).clipped_at_scale.value_or(0)));
  if (const std::vector<int> ranks = step.ranks_with(&StepRecord::not_zeroed);
      book.persists("not zeroed", !ranks.empty())) {
    const std::string name = step.records.at(ranks.front()).not_zeroed.value_or("");
    book.report("reduction", finding_of({Code::GradientsKept, step.index, ranks, {name}},
                                        "at step {}, {} still has the gradient that the last update used, and backward "
                                        "adds to it. Call zero_grad() once after each step.",
                                        step.index, printable(name)));
  }
  for (const auto& [rank, record] : step.records) {
    if (!record.changed_state || book.has(Code::ResumeMismatch)) continue;
    const auto& [name, key] = *record.changed_state;
    book.report("update",
                finding_of({Code::UpdateMismatch, step.index, {rank}, {name}},
                           "the optimizer's {} for {} is not at step {} as the last step left it, and nothing "
                           "was loaded. Something resets its state.",
                           quote(key), printable(name), step.index));
  }
}

void check_updates(const Step& step, Recollection& past, Book& book) {
  check_moves(step, book);
  if (!book.has(Code::ResumeMismatch)) check_counts(step, past, book);
}

void check_devices(const Step& step, Book& book) {
  book.explain("devices", "no plain nn.Linear and no recomputation was seen outside compiled code");
  for (const auto& [rank, record] : step.records) {
    const double eps = eps_of(record.precision);
    if (const std::optional<Miss>& again = record.recomputed;
        again && !book.score("devices", again->error / repeat_tolerance(eps), step.index, again->name)) {
      book.report("devices", record.redraws
                                 ? masks_redrawn(step.index, {rank}, again->name)
                                 : finding_of({Code::RecomputeDiffers, step.index, {rank}},
                                              "at step {}, recomputation gives {} an input that is {} off the "
                                              "forward pass's, on rank {}. Look for state that forward changes, "
                                              "or else suspect the device.",
                                              step.index, quote(again->name), format_percent(again->error), rank));
    }
    const std::optional<Miss>& product = record.product;
    if (!product || !std::isfinite(product->size)) continue;
    // Only sums in fp32 or fp64 round at each term.
    const double tolerance =
        sum_tolerance(eps, eps > fp32_eps ? 1 : static_cast<double>(product->terms)) * product->size;
    if (book.score("devices", share(product->error, tolerance), step.index, product->name)) continue;
    book.report("devices", finding_of({Code::BaselineInexact, step.index, {rank}},
                                      "at step {}, the product of {} misses its checksum by {} of its size on rank {}, "
                                      "which {} rounding cannot explain. Suspect that rank's device or library.",
                                      step.index, quote(product->name), significant(product->error / product->size, 2),
                                      rank, record.precision));
  }
}

}  // namespace isograd::judge::audit
