#pragma once

#include "harness/parallel/engine.hpp"
#include "harness/spec/case.hpp"
#include "harness/trace/pieces.hpp"

// An engine's shards as pieces in a folder: for traces, and for checkpoints.

namespace isograd {

/// The parameters before a step and, unless the case has ended, its gradients. Returns the list for the manifest.
std::vector<trace::Piece> write_step(Engine& engine, const Case& c, int step, const fs::path& folder, int rank);

/// Writes no file if the latest step had none.
void write_choices(Engine& engine, const fs::path& path);

/// Each rank writes its own shards.
void save_checkpoint(Engine& engine, const fs::path& folder, int rank);
/// Each rank reads the pieces that overlap its shards, whichever layout of `saved_ranks` ranks wrote them.
void load_checkpoint(Engine& engine, const fs::path& folder, int saved_ranks);

}  // namespace isograd
