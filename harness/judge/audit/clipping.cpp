// All ranks scale their gradients by one factor, which follows from the norm of all of them together.

#include "harness/judge/audit/checks.hpp"
#include "harness/judge/tolerance.hpp"

namespace isograd::judge::audit {
namespace {

struct Norm {
  double squares = 0;
  double rough_squares = 0;
  double eps = 0;

  void add(const Piece& piece) {
    squares += piece.given.at(signs);
    rough_squares += piece.rough_norm ? *piece.rough_norm * *piece.rough_norm : piece.given.at(signs);
    eps = std::max({eps, piece.gradient_eps, fp32_eps});
  }
  double value() const { return std::sqrt(squares); }
  double factor(double limit) const { return std::min(1.0, limit / (value() + 1e-6)); }
  /// With what PyTorch's own norm is off by.
  double tolerance() const {
    return norm_tolerance(eps) + 2 * share(std::abs(std::sqrt(rough_squares) - value()), value());
  }
};

/// By how much one rank's call has shrunk its gradients, and their own norm.
struct Shrinking {
  Norm own;
  double after = 0;

  double factor() const { return std::sqrt(after / own.squares); }
};

std::map<int, Shrinking> shrinkings(const Step& step, size_t call) {
  std::map<int, Shrinking> ranks;
  for (const auto& [rank, record] : step.records) {
    for (const Piece& piece : record.pieces) {
      if (piece.clip != call || piece.given.empty() || piece.clipped.empty() || norm_of(piece.given) == 0) continue;
      ranks[rank].own.add(piece);
      ranks[rank].after += piece.clipped.at(signs);
    }
  }
  return ranks;
}

/// Of the gradients of one call, or of all calls. Each copy counts once.
Norm whole_norm(const Step& step, std::optional<size_t> call) {
  Norm norm;
  for (const Spread& tensor : step.tensors) {
    for (const Copies& copies : tensor.parts) {
      const Held* held = holder_with(copies, &Piece::given);
      if (held != nullptr && held->piece->clip && held->piece->clip == call.value_or(*held->piece->clip))
        norm.add(*held->piece);
    }
  }
  return norm;
}

Finding wrong_norm(const Step& step, const std::map<int, Shrinking>& ranks, const Norm& whole, double limit) {
  Sighting seen{Code::ClipNorm, step.index};
  double all_ranks = 0;
  for (const auto& [rank, shrinking] : ranks) {
    all_ranks += shrinking.own.squares;
    if (std::abs(shrinking.factor() / whole.factor(limit) - 1) > whole.tolerance()) seen.ranks.push_back(rank);
  }
  const Shrinking& first = ranks.at(seen.ranks.at(0));
  const auto fits = [&](double norm) {
    return explains_norm(std::min(1.0, limit / norm), first.factor(), whole.factor(limit));
  };
  const char* cause = "Sum the squares over all stages and shards, and count each copy once.";
  if (fits(std::sqrt(all_ranks))) cause = "That follows from a norm in which every copy counts.";
  if (fits(first.own.value())) cause = "That follows from the norm of its own stage or shards alone.";
  return finding_of(seen,
                    "at step {}, rank {} scales its gradients by {}, but their norm over all ranks is {}, which with a "
                    "limit of {:g} gives {}. {}",
                    step.index, seen.ranks.front(), significant(first.factor(), 4), significant(whole.value(), 4),
                    limit, significant(whole.factor(limit), 4), cause);
}

bool check_call(const Step& step, size_t call, bool may_differ, Book& book) {
  const double limit = step.first().clips.at(call).limit;
  const std::map<int, Shrinking> ranks = shrinkings(step, call);
  const auto used_by = [&](const Norm& norm) {
    double used = 0;
    for (const auto& [rank, shrinking] : ranks)
      used = std::max(used, std::abs(shrinking.factor() / norm.factor(limit) - 1) / norm.tolerance());
    return used;
  };
  const Norm own = whole_norm(step, call);
  if (!std::isfinite(own.squares) || ranks.empty()) return true;
  // Several calls may share one norm.
  const double used =
      std::min(used_by(own), step.first().clips.size() > 1 ? used_by(whole_norm(step, std::nullopt)) : INFINITY);
  if (used > 1 && may_differ) return true;
  return book.score("clipping", used, step.index) || book.report("clipping", wrong_norm(step, ranks, own, limit));
}

/// The factor by which a rank has scaled all its gradients since backward, if there is one.
std::optional<double> factor_by_hand(const StepRecord& record) {
  double before = 0;
  double after = 0;
  const auto counts = [](const Piece& piece) {
    return piece.optimizer == 0 && !piece.reduced.empty() && !piece.applied.empty();
  };
  for (const Piece& piece : record.pieces) {
    before += counts(piece) ? piece.reduced.at(signs) : 0;
    after += counts(piece) ? piece.applied.at(signs) : 0;
  }
  const double factor = std::sqrt(after / before);
  const bool is_uniform = std::ranges::all_of(record.pieces, [&](const Piece& piece) {
    return !counts(piece) || distance(piece.applied, piece.reduced, factor) <=
                                 norm_tolerance(piece.gradient_eps) * norm_of(piece.applied);
  });
  return before > 0 && is_uniform ? std::optional(factor) : std::nullopt;
}

void check_by_hand(const Step& step, Book& book) {
  std::map<double, int> factors;
  double eps = fp32_eps;
  for (const auto& [rank, record] : step.records) {
    const std::optional<double> factor = factor_by_hand(record);
    if (!factor) return;
    factors[*factor] = rank;
    for (const Piece& piece : record.pieces) eps = std::max(eps, piece.gradient_eps);
  }
  const auto [least, least_rank] = *factors.begin();
  const auto [most, most_rank] = *factors.rbegin();
  if ((least == 1 && most == 1) || step.records.size() == 1) return;
  book.remark("clipping", "by hand, so only the ranks' agreement is judged");
  if (book.score("clipping", (most / least - 1) / norm_tolerance(eps), step.index)) return;
  book.report("clipping",
              finding_of({Code::ClipNorm, step.index, {least_rank, most_rank}},
                         "at step {}, the script scales the reduced gradients by {} on rank {} and by {} on "
                         "rank {}. Each probably clips by the norm of its own stage or shards.",
                         step.index, significant(least, 4), least_rank, significant(most, 4), most_rank));
}

}  // namespace

void check_clipping(const Step& step, Book& book) {
  book.explain("clipping", step.has_all ? "no clipping by a norm was seen" : "it needs the records of all ranks");
  if (!step.has_all) return;
  if (!step.any([](const StepRecord& record) { return !record.clips.empty(); })) return check_by_hand(step, book);
  const size_t calls = step.first().clips.size();
  if (step.any([&](const StepRecord& r) {
        return r.clips.size() != calls || !std::ranges::all_of(r.clips, &Clip::is_whole);
      }))
    return book.explain("clipping",
                        "the ranks clip in different calls, or a gradient could not be read without a collective");
  const double largest = largest_norm(step, &Piece::given);
  int optimizers = 0;
  for (const Spread& tensor : step.tensors) {
    for (const Copies& copies : tensor.parts) {
      optimizers = std::max(optimizers, copies.holders.front().piece->optimizer.value_or(0) + 1);
      if (copies_apart(step, copies, &Piece::given, largest) <= 1) continue;
      book.report("clipping",
                  finding_of({Code::ClipNorm, step.index, step.ranks_with(&StepRecord::is_taken), {tensor.name}},
                             "at step {}, ranks clip their own gradients before those are reduced, as for {}, "
                             "so each takes another norm. Clip after the reduction.",
                             step.index, printable(tensor.name)));
      return;
    }
  }
  // With more calls than optimizers, each tensor may be meant to have a norm of its own.
  for (size_t call = 0; call < calls && check_call(step, call, std::cmp_greater(calls, optimizers), book);) ++call;
}

}  // namespace isograd::judge::audit
