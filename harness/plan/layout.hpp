#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "harness/plan/axes.hpp"
#include "harness/support/range.hpp"

namespace isograd {

enum class ScheduleKind { GPipe, OneFOneB, Interleaved, ZeroBubble };
enum class Wrap { Whole, Block, Size };

constexpr int64_t largest_world = 1 << 20;

/// How a workload is spread over ranks. DDP, ZeRO, FSDP and HSDP are all (replicate, shard, zero).
struct Layout {
  int pp = 1;
  int replicate = 1;
  int shard = 1;
  int cp = 1;
  int tp = 1;
  int ep = 1;        ///< No axis of its own: it is carved out of those that split the tokens.
  bool ring = true;  ///< Keys go round the cp ranks. Else those trade positions for heads.
  int zero = 0;      ///< What the shard axis splits: 1 optimizer state, 2 gradients too, 3 parameters too.
  Wrap wrap = Wrap::Block;
  int64_t wrap_size = 0;
  bool sp = false;
  ScheduleKind schedule = ScheduleKind::OneFOneB;
  int chunks = 1;         ///< Runs of layers on each stage.
  bool balanced = false;  ///< Chunks have equal FLOPs, not equal numbers of layers.
  int microbatches = 0;   ///< 0 until the case chooses it from the batch.
  int accumulate = 1;
  bool recompute = false;
  Axes order = {};  ///< Outermost first. Empty for the table's.

  /// The keys that were given, in canonical order and spelling, with -1 resolved.
  std::vector<std::pair<std::string, std::string>> entries;

  int degree(Axis axis) const { return this->*spec_of(axis).degree; }
  /// Into how many parts all axes together split that.
  int parts(Splits what) const;
  int dp() const { return parts(Splits::Rows); }
  /// Among how many ranks a step's tokens are divided.
  int token_parts() const { return dp() * cp; }
  int world_size() const;
  bool shards_state(Axis axis) const { return spec_of(axis).shards_state && zero > 0; }
  /// The factor of `ep` that an axis gives. The innermost axis gives all that it can, as in torchtitan.
  int carved(Axis axis) const;
  /// How many of the token parts keep the same state.
  int copies(bool of_expert = false) const;
  /// The positions of each row that one of the cp ranks has. Of 2·cp equal pieces it takes one from each end, which
  /// evens out causal attention's work.
  std::vector<Range> positions(int cp_index, int64_t seq_len) const;
  /// Among how many ranks the axes divide one matrix.
  int pieces_of_a_matrix() const;
  /// The layout of the ranks that read the same rows.
  Layout of_one_replica() const;
  /// The numbers by which a gradient may be wrongly scaled, each with its name, the likeliest first.
  std::vector<std::pair<int, std::string>> named_degrees() const;
  /// Forward and backward passes of one replica in one step.
  int passes() const { return accumulate * microbatches; }

  /// Whether every stage ends all its forward passes before its first backward pass.
  bool forwards_first() const { return passes() == 1 || (schedule == ScheduleKind::GPipe && accumulate == 1); }

  /// "pp=2,ddp=2,zero=1", or "single". It parses back to the same layout.
  std::string text() const;
  /// "pp2-ddp2-zero1", for case ids.
  std::string slug() const;
};

/// The key of `Layout::ep`, and the name of its groups.
constexpr const char* expert_key = "ep";

/// In the order of ScheduleKind.
const std::vector<std::string>& schedule_names();
inline const std::string& schedule_name(ScheduleKind kind) { return schedule_names().at(static_cast<size_t>(kind)); }

}  // namespace isograd
