// The checks that need no arithmetic: coverage and init.

#include <set>

#include "harness/judge/checks/checks.hpp"
#include "harness/judge/reference/model/step.hpp"
#include "harness/support/slices.hpp"
#include "reference/weights.hpp"

namespace isograd::judge::model {
namespace {

/// The least that a trace must have of a tensor. The optimizer's state follows one form of a gradient from step 0 on.
trace::Form form_of(const Subject& subject, const trace::PieceReader& first, const std::string& key, int step) {
  if (subject.header.version < 2) return trace::Form::Values;
  if (first.is_sketched(key)) return trace::Form::Sketch;
  return step == 0 && key.starts_with(trace::parameter_kind) ? trace::Form::Digest : trace::Form::Values;
}

bool lie_within(const std::vector<Range>& ranges, int64_t size) {
  return std::ranges::all_of(ranges,
                             [=](Range own) { return 0 <= own.begin && own.begin < own.end && own.end <= size; });
}

void require_tensors(const Subject& subject, const trace::PieceReader& first, const trace::PieceReader& pieces,
                     int step) {
  const at::ScalarType master = subject.c.workload.precision == Precision::Fp64 ? at::kDouble : at::kFloat;
  std::set<std::string> wanted;
  for (const ParameterSpec& spec : subject.model.parameters) {
    for (const char* kind : {trace::parameter_kind, trace::gradient_kind}) {
      if (kind == trace::gradient_kind && (step == subject.c.steps || !subject.c.workload.trains(spec))) continue;
      const std::string& key = *wanted.insert(piece_key(kind, spec.name)).first;
      const trace::Form form = form_of(subject, first, key, step);
      pieces.require_whole(key, spec.shape, master, form);
      if (form != trace::Form::Sketch && pieces.is_sketched(key))
        throw trace::Damaged("{} is sketched, which needs version 2 and a sketch at every step", key);
    }
  }
  for (const auto& [key, entry] : pieces.entries()) {
    if (!wanted.contains(key)) throw trace::Damaged("{} is not a tensor of this case", quote(key));
  }
  for (const trace::Manifest& manifest : pieces.manifests()) {
    if (manifest.step != step) throw trace::Damaged("rank {}'s manifest is of step {}", manifest.rank, manifest.step);
    if (!lie_within(manifest.rows, subject.c.workload.batch))
      throw trace::Damaged("rank {} lists rows that are not in the batch", manifest.rank);
    if (!lie_within(manifest.positions, subject.c.workload.seq_len))
      throw trace::Damaged("rank {} lists positions that are not in a row", manifest.rank);
  }
}

/// Other copies would still tile a tensor of which one copy went missing, so each rank's holdings must not change.
class Holdings {
 public:
  void compare(const trace::PieceReader& pieces) {
    for (const trace::Manifest& manifest : pieces.manifests()) {
      std::map<std::string, int> counts;
      for (const trace::Piece& piece : manifest.pieces) ++counts[piece.kind];
      for (const char* kind : {trace::parameter_kind, trace::gradient_kind}) {
        const auto has_kind = [&](const auto& entry) { return entry.first.starts_with(kind); };
        if (std::ranges::none_of(pieces.entries(), has_kind)) continue;
        const int earlier = counts_.try_emplace({manifest.rank, kind}, counts[kind]).first->second;
        if (earlier == counts[kind]) continue;
        throw trace::Damaged("rank {} has {} {} pieces, but had {} before", manifest.rank, counts[kind], kind, earlier);
      }
    }
  }

 private:
  std::map<std::pair<int, std::string>, int> counts_;
};

}  // namespace

bool check_coverage(const Subject& subject, Ledger& ledger) {
  std::optional<int> step = 0;
  try {
    const trace::PieceReader first = subject.read(0);
    Holdings holdings;
    for (int i = 0; i <= subject.c.steps; ++i) {
      step = i;
      const trace::PieceReader pieces = subject.read(i);
      require_tensors(subject, first, pieces, i);
      if (i == subject.c.resume_step) holdings = {};
      holdings.compare(pieces);
      const Layout& layout = subject.c.layout_at(i);
      require_gradients(pieces, trace::gradient_kind, layout.zero > 0);
      require_copies(pieces, [&](const std::string& key) {
        return layout.copies(subject.parameter(key.substr(key.find('/') + 1)).expert >= 0);
      });
    }
    step.reset();
    trace::require_no_more(subject.folder, "step", subject.c.steps + 1);
    subject.timed_steps();
  } catch (const trace::Damaged& error) {
    return reject_damaged(error, step, ledger);
  }
  return ledger.score("coverage", 0);
}

bool check_init(const Step& step, Ledger& ledger) {
  const Workload& workload = step.subject.c.workload;
  if (!workload.model.is_preset)
    ledger.note("init", workload.checkpoint ? "the weights are the checkpoint's"
                                            : "the model has only a config, so its weights are seeded");
  Strings wrong;
  std::set<int> holders;
  for (const ParameterSpec& spec : step.subject.model.parameters) {
    const std::string key = parameter_key(spec.name);
    for (const trace::Part& part : step.pieces.entries().at(key).parts) {
      uint32_t expected = 0;
      for (const Range& range : parts_of(part.region.range, 1 << 22)) {
        const at::Tensor values =
            reference::initial_values(workload, spec, {part.region.offset, part.region.extent}, range);
        expected = trace::digest(values.to(reference::dtypes_of(workload.precision).master), expected);
      }
      if (expected == step.pieces.digest_of(key, part.holders.front())) continue;
      if (wrong.empty() || wrong.back() != spec.name) wrong.push_back(spec.name);
      add_holders(holders, part);
    }
  }
  if (wrong.empty()) return ledger.score("init", 0);
  const std::vector<int> ranks(holders.begin(), holders.end());
  return ledger.reject(
      "init", finding_of({Code::InitMismatch, 0, ranks, wrong},
                         "{} of {} parameters do not start from the reference's values ({}), on {}. Check the seed, "
                         "and each piece's position.",
                         wrong.size(), step.evidence.parameters.size(), some_of(wrong), numbered("rank", ranks)));
}

}  // namespace isograd::judge::model
