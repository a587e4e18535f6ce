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

}  // namespace

std::vector<trace::Piece> write_state(Engine& engine, const std::vector<StateKind>& kinds, const fs::path& folder,
                                      int rank) {
  // Small copies keep their values, for whoever opens a failed trace.
  constexpr int64_t largest_written_copy = 1024;
  std::vector<trace::PieceValues> pieces;
  for (const StateKind kind : kinds) {
    for (const Shard& shard : engine.shards(kind)) {
      pieces.push_back(
          {piece_of(kind, shard), shard.values, !shard.primary && shard.range.size() > largest_written_copy});
    }
  }
  return trace::write_pieces(folder, rank, pieces);
}

void save_checkpoint(Engine& engine, const fs::path& folder, int rank, int updates) {
  trace::Manifest manifest;
  manifest.rank = rank;
  manifest.step = updates;
  manifest.pieces = write_state(engine, {saved_kinds.begin(), saved_kinds.end()}, folder, rank);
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
        if (span_of(part.region, wanted.shape).overlap(span).size() > 0) saved.paint(whole, wanted.key(), part);
      }
      shard.values.copy_(trace::extract(whole, wanted.region));
    }
  }
  engine.resume(saved.manifests().front().step);
}

}  // namespace isograd
