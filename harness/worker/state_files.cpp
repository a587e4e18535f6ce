#include "harness/worker/state_files.hpp"

#include <array>

namespace isograd {
namespace {

constexpr std::array saved_kinds = {StateKind::Parameter, StateKind::FirstMoment, StateKind::SecondMoment};

trace::Piece piece_of(StateKind kind, const Shard& shard) {
  constexpr std::array names = {trace::parameter_kind, trace::gradient_kind, "first_moment", "second_moment"};
  return {names.at(static_cast<size_t>(kind)),
          shard.parameter->name,
          shard.parameter->shape,
          {shard.box.offset, shard.box.extent, shard.range},
          {}};
}

/// From the first to the last element of the flattened tensor that the region touches.
Range span_of(const trace::Region& region, const Shape& shape) {
  const std::vector<Range> runs = trace::runs_of(region, shape);
  return runs.empty() ? Range{} : Range{runs.front().begin, runs.back().end};
}

/// Small copies keep their values, for whoever opens a failed trace.
trace::Form plain_form(const Shard& shard) {
  constexpr int64_t largest_written_copy = 1024;
  return shard.primary || shard.range.size() <= largest_written_copy ? trace::Form::Values : trace::Form::Digest;
}

}  // namespace

std::vector<trace::Piece> write_step(Engine& engine, const Case& c, int step, const fs::path& folder, int rank) {
  std::vector<trace::PieceValues> pieces;
  // The judge has the first parameters from the seed or the checkpoint.
  const bool known = c.sketch && step == 0;
  for (const Shard& shard : engine.shards(StateKind::Parameter))
    pieces.push_back(
        {piece_of(StateKind::Parameter, shard), shard.values, known ? trace::Form::Digest : plain_form(shard)});
  for (const Shard& shard : step < c.steps ? engine.shards(StateKind::Gradient) : std::vector<Shard>{}) {
    const trace::Form brief = shard.primary ? trace::Form::Sketch : trace::Form::Digest;
    pieces.push_back(
        {piece_of(StateKind::Gradient, shard), shard.values, c.sketches(*shard.parameter) ? brief : plain_form(shard)});
  }
  return trace::write_pieces(folder, rank, pieces, c.workload.seed);
}

void write_choices(Engine& engine, const fs::path& path) {
  const Choices choices = engine.take_choices();
  if (choices.empty()) return;
  fs::create_directories(path.parent_path());
  trace::write_safetensors(path, {choices.begin(), choices.end()});
}

void save_checkpoint(Engine& engine, const fs::path& folder, int rank) {
  std::vector<trace::PieceValues> pieces;
  for (const StateKind kind : saved_kinds) {
    for (const Shard& shard : engine.shards(kind))
      pieces.push_back({piece_of(kind, shard), shard.values, plain_form(shard)});
  }
  trace::Manifest manifest;
  manifest.rank = rank;
  const auto [updates, scaler] = engine.progress();
  manifest.step = updates;
  if (scaler.is_on()) manifest.scaling = {scaler.scale, false, scaler.clean_steps};
  manifest.pieces = trace::write_pieces(folder, rank, pieces);
  trace::write_manifest(folder, manifest);
}

void load_checkpoint(Engine& engine, const fs::path& folder, int saved_ranks) {
  const trace::PieceReader saved(folder, saved_ranks);
  for (const StateKind kind : saved_kinds) {
    for (const Shard& shard : engine.shards(kind)) {
      const trace::Piece wanted = piece_of(kind, shard);
      saved.require_whole(wanted.key(), wanted.shape, shard.values.scalar_type());
      const Range span = span_of(wanted.region, wanted.shape);
      const at::Tensor whole = at::empty(wanted.shape, shard.values.scalar_type());
      for (const trace::Part& part : saved.entries().at(wanted.key()).parts) {
        if (span_of(part.region, wanted.shape).overlap(span).size() > 0) saved.paint(whole, 0, wanted.key(), part);
      }
      shard.values.copy_(trace::extract(whole, wanted.region));
    }
  }
  const trace::Manifest& manifest = saved.manifests().front();
  const trace::Scaling scaling = manifest.scaling.value_or(trace::Scaling{});
  engine.resume(
      {manifest.step, {scaling.scale, engine.progress().scaler.growth_interval, scaling.clean_steps.value_or(0)}});
}

}  // namespace isograd
