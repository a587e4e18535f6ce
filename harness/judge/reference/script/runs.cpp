#include "harness/judge/reference/script/runs.hpp"

#include <ranges>
#include <set>

#include "harness/support/slices.hpp"

namespace isograd::judge::script {
namespace {

Digests first_views(const Record& record) {
  Digests all;
  for (const Pass& pass : record.passes) {
    if (pass.derived || pass.inputs.empty() || pass.inputs.front().views.empty()) continue;
    append(all, pass.inputs.front().views.front());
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

Record joined(const std::vector<Record>& records) {
  const std::vector<int> readers = find_readers(records);
  Record all = records.front();
  for (int rank = 1; rank < std::ssize(records); ++rank) {
    const Record& own = records[rank];
    all.settings.insert(own.settings.begin(), own.settings.end());
    append(all.tied, own.tied);
    all.norm_error = std::max(all.norm_error, own.norm_error);
    all.random = all.random || own.random;
    all.dropout = all.dropout || own.dropout;
    if (readers[rank] != rank) continue;
    append(all.passes, own.passes);
    for (const Sums& sums : own.outputs) {
      auto known = std::ranges::find(all.outputs, sums.name, &Sums::name);
      if (known == all.outputs.end()) known = all.outputs.insert(known, {sums.name});
      known->elements += sums.elements;
      known->squares += sums.squares;
    }
  }
  return all;
}

RunStep::RunStep(const fs::path& trace, int step, int ranks) : pieces(trace::step_folder(trace, step), ranks) {
  for (const trace::Manifest& manifest : pieces.manifests()) {
    if (manifest.step != step) throw trace::Damaged("rank {}'s manifest is of step {}", manifest.rank, manifest.step);
    try {
      records.push_back(manifest.script ? decode<Record>(*manifest.script) : Record{});
    } catch (const Json::exception& error) {
      throw trace::Damaged(R"(rank {}'s "script" is malformed: {})", manifest.rank, printable(error.what()));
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
  throw trace::Damaged("a run has nothing of {}", printable(name));
}

at::Tensor RunStep::read(const char* kind, const std::string& name, Range span) const {
  if (!has(kind, name)) return at::zeros({span.size()}, at::kDouble);
  if (pieces.entries().at(piece_key(kind, name)).shape != shape(name))
    throw trace::Damaged("{} has another shape than its parameter", printable(piece_key(kind, name)));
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
  if (run.world_size < 1 || run.world_size > largest_world || run.steps < 1 || run.at < 0)
    throw trace::Damaged("trace.json gives no rank or no step");
}

RunStep Script::alone(const std::string& rerun, int step) const {
  const fs::path own = folder / "one-process" / rerun;
  int ranks = 1;
  while (fs::exists(trace::rank_file(trace::step_folder(own, step), ranks, ".json"))) ++ranks;
  RunStep run(own, step, ranks);
  run.records = {joined(run.records)};
  return run;
}

bool Script::has_rerun(const std::string& rerun, int step) const {
  return fs::exists(trace::rank_file(trace::step_folder(folder / "one-process" / rerun, step), 0, ".json"));
}

double Script::working_eps() const {
  const std::map<std::string, double> known = {
      {"fp64", fp64_eps}, {"fp32", fp32_eps}, {"tf32", fp16_eps}, {"fp16", fp16_eps}, {"bf16", bf16_eps}};
  if (!known.contains(run.precision))
    throw trace::Damaged("trace.json has the unknown precision {}", quote(run.precision));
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

Partitioning Step::partitioning() const {
  Partitioning partitioning;
  const Record& first = parallel.records.front();
  for (const auto& [name, degree] : first.degrees)
    partitioning.degrees.emplace_back(degree, fmt::format("the {} degree", name));
  partitioning.microbatches = static_cast<int>(first.passes.size());
  partitioning.stage_of_rank = stages;
  partitioning.parts = std::ranges::max(stages) + 1;
  append(partitioning.degrees, {{script.run.world_size, "the number of processes"},
                                {partitioning.microbatches, "the micro-batch count"},
                                {script.run.world_size / partitioning.parts, "the number of a stage's ranks"},
                                {partitioning.parts, "the number of stages"}});
  for (const trace::Manifest& manifest : parallel.pieces.manifests()) {
    const int stage = stages[manifest.rank];
    for (const trace::Piece& piece : manifest.pieces) {
      if (partitioning.part_of.try_emplace(piece.name, stage).first->second != stage)
        partitioning.shared.insert(piece.name);
    }
  }
  return partitioning;
}

bool Step::any(bool Record::* fact) const {
  return plain.records.front().*fact || std::ranges::any_of(parallel.records, fact);
}

}  // namespace isograd::judge::script
