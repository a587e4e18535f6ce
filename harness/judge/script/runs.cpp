#include "harness/judge/script/runs.hpp"

#include <ranges>
#include <set>

#include "harness/support/slices.hpp"

namespace isograd::judge::script {
namespace {

Digests first_views(const Record& record) {
  Digests all;
  for (const Pass& pass : record.passes) {
    if (pass.derived || pass.inputs.empty() || pass.inputs.front().views.empty()) continue;
    std::ranges::copy(pass.inputs.front().views.front(), std::back_inserter(all));
  }
  return all;
}

std::vector<int> find_readers(const std::vector<Record>& records) {
  std::vector<int> readers;
  for (const Record& record : records) {
    int& first = readers.emplace_back(static_cast<int>(readers.size()));
    for (const int peer : record.peers) {
      if (peer >= 0 && peer < first && first_views(records[peer]) == first_views(record)) first = peer;
    }
  }
  return readers;
}

/// Ranks are of one stage if they hold most of their parameters in common. A shard may miss the small ones.
std::vector<int> find_stages(const trace::PieceReader& pieces) {
  std::vector<std::set<std::string>> held;
  std::vector<int> stages;
  for (const trace::Manifest& manifest : pieces.manifests()) {
    std::set<std::string> own;
    for (const trace::Piece& piece : manifest.pieces) own.insert(piece.name);
    const auto same = std::ranges::find_if(held, [&](const std::set<std::string>& names) {
      const auto common = std::ranges::count_if(own, [&](const std::string& name) { return names.contains(name); });
      return own.empty() || 2 * common > std::min(std::ssize(own), std::ssize(names));
    });
    stages.push_back(static_cast<int>(same - held.begin()));
    if (same == held.end()) held.push_back(std::move(own));
  }
  return stages;
}

}  // namespace

RunStep::RunStep(const fs::path& trace, int step, int ranks) : pieces(trace::step_folder(trace, step), ranks) {
  for (const trace::Manifest& manifest : pieces.manifests()) {
    if (manifest.step != step)
      throw trace::Damaged(cat("rank ", manifest.rank, "'s manifest is of step ", manifest.step));
    try {
      records.push_back(manifest.script ? decode<Record>(*manifest.script) : Record{});
    } catch (const Json::exception& error) {
      throw trace::Damaged(cat("rank ", manifest.rank, "'s \"script\" is malformed: ", printable(error.what())));
    }
  }
}

Names RunStep::names(const char* kind) const {
  Names ordered;
  std::set<std::string> seen;
  for (const trace::Manifest& manifest : pieces.manifests()) {
    for (const trace::Piece& piece : manifest.pieces) {
      if (piece.kind == kind && seen.insert(piece.name).second) ordered.push_back(piece.name);
    }
  }
  return ordered;
}

const Shape& RunStep::shape(const std::string& name) const {
  for (const char* kind : {trace::parameter_kind, update_kind, trace::gradient_kind}) {
    if (has(kind, name)) return pieces.entries().at(piece_key(kind, name)).shape;
  }
  throw trace::Damaged(cat("a run has nothing of ", printable(name)));
}

at::Tensor RunStep::read(const char* kind, const std::string& name, Range span) const {
  if (!has(kind, name)) return at::zeros({span.size()}, at::kDouble);
  if (pieces.entries().at(piece_key(kind, name)).shape != shape(name))
    throw trace::Damaged(cat(printable(piece_key(kind, name)), " has another shape than its parameter"));
  return pieces.read(piece_key(kind, name), span).to(at::kDouble);
}

at::Tensor RunStep::tensor(const char* kind, const std::string& name) const {
  return read(kind, name, {0, elements(shape(name))}).view(shape(name));
}

void read_gradients(const std::vector<const RunStep*>& runs, const Names& names, const Visit& visit) {
  for (const std::string& name : names) {
    const int64_t size = elements(runs.front()->shape(name));
    for (const Range& span : slices_of({0, size})) {
      Slice slice{name, size, span, runs.front()->read(trace::gradient_kind, name, span)};
      for (const RunStep* rerun : runs | std::views::drop(1))
        slice.reruns.push_back(rerun->read(trace::gradient_kind, name, span));
      visit(slice);
    }
  }
}

Script::Script(fs::path folder, trace::Header header)
    : folder(std::move(folder)), header(std::move(header)), run(decode<Run>(this->header.script.value_or(Json()))) {
  if (run.world_size < 1 || run.world_size > largest_world || run.steps < 1)
    throw trace::Damaged("trace.json gives no rank or no step");
}

bool Script::has_rerun(const std::string& rerun, int step) const {
  return fs::exists(trace::rank_file(trace::step_folder(folder / "one-process" / rerun, step), 0, ".json"));
}

double Script::working_eps() const {
  const std::map<std::string, double> known = {
      {"fp64", fp64_eps}, {"fp32", fp32_eps}, {"tf32", fp16_eps}, {"fp16", fp16_eps}, {"bf16", bf16_eps}};
  if (!known.contains(run.precision))
    throw trace::Damaged(cat("trace.json has the unknown precision ", quote(run.precision)));
  return known.at(run.precision);
}

Step::Step(const Script& script, int index)
    : script(script),
      index(index),
      parallel(script.parallel(index)),
      plain(script.alone("plain", index)),
      nudged({script.alone("nudged-up", index), script.alone("nudged-down", index)}),
      readers(find_readers(parallel.records)),
      stages(find_stages(parallel.pieces)) {}

Spread Step::spread() const {
  Spread spread;
  const Record& first = parallel.records.front();
  for (const auto& [name, degree] : first.degrees) spread.degrees.emplace_back(degree, cat("the ", name, " degree"));
  spread.microbatches = static_cast<int>(first.passes.size());
  spread.stage_of_rank = stages;
  spread.parts = std::ranges::max(stages) + 1;
  spread.degrees.insert(spread.degrees.end(), {{script.run.world_size, "the number of processes"},
                                               {spread.microbatches, "the micro-batch count"},
                                               {script.run.world_size / spread.parts, "the number of a stage's ranks"},
                                               {spread.parts, "the number of stages"}});
  for (const trace::Manifest& manifest : parallel.pieces.manifests()) {
    const int stage = stages[manifest.rank];
    for (const trace::Piece& piece : manifest.pieces) {
      if (spread.part_of.try_emplace(piece.name, stage).first->second != stage) spread.shared.insert(piece.name);
    }
  }
  return spread;
}

bool Step::any(bool Record::* fact) const {
  return plain.records.front().*fact || std::ranges::any_of(parallel.records, fact);
}

}  // namespace isograd::judge::script
