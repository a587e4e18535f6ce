#pragma once

#include <map>

#include <vector>

#include "harness/plan/mesh.hpp"
#include "harness/plan/schedule.hpp"
#include "harness/plan/workload.hpp"

// Everything that one rank holds and does in a step, as data. The native engine executes it, and the cost model
// reads it.
//
// A *unit* is a run of segments whose parameters are gathered, freed and reduced together: an FSDP unit, or a DDP
// bucket. Its parameters lie in flat *buckets*, one for each way of treating them. A *pass* is one micro-batch's
// forward and backward; a step has accumulate × microbatches of them.

namespace isograd {

/// How a parameter lies along one axis. Those with copies come last.
enum class AxisPlacement {
  Single,       ///< One position holds it.
  Block,        ///< Each holds a block of it.
  FlatShard,    ///< Each computes a part of its gradient, and updates one flat shard.
  PartialCopy,  ///< Each holds a copy, and computes a part of its gradient.
  EqualCopy,    ///< Each holds a copy, and computes all of its gradient.
  TiedEnds,     ///< The first and the last each hold a copy, and compute a part of its gradient.
};

AxisPlacement place_parameter(const Architecture& model, int parameter, const Layout& layout, Axis axis);

/// Of a bucket's working copy, which is what is gathered.
enum class Format { Master, Working, Fp8 };

struct Slot {
  int parameter;  ///< Index into Architecture::parameters.
  Box box;        ///< This rank's tensor-parallel block of it.
  Range place;    ///< In the bucket.
  bool decays;
};

struct Bucket {
  std::vector<Slot> slots;
  int64_t size = 0;  ///< Padded to a multiple of the number of shards.
  Group shards;      ///< Ranks that each update one part of it.
  Range shard;       ///< The part that this rank updates.
  bool trainable = true;
  Format format = Format::Master;
  bool of_experts = false;
  bool is_orthogonalised = false;  ///< By Muon.
  Group copies;                    ///< Ranks that hold the same shard, and sum their gradients.
  double scale = 1;                ///< Applied after that sum.
  bool spans_stages = false;       ///< A tied embedding, whose sum must wait for the end of the pipeline.
  bool primary = true;             ///< False for all but one copy.
  bool in_norm = true;             ///< False for all but one copy within `RankPlan::norm`.
  bool is_gathered = false;        ///< Its working copy exists only from gather to release.
  bool is_scattered = false;       ///< Its whole gradient exists only until it is reduced.
};

struct Unit {
  std::vector<int> segments;
  std::vector<Bucket> buckets;
};

/// The balancing loss needs the whole batch's count of tokens for each expert, which Count sums, before any backward
/// pass. Where the schedule has not made all forward passes by then, a *survey* comes first: Route is a forward pass
/// that keeps only the routers' choices.
enum class Op { Gather, Release, Forward, Backward, Weights, Reduce, Exchange, Route, Count };

/// The input of a segment in one pass, or the gradient of that input.
struct Boundary {
  bool gradient;
  int segment;
  int pass;

  auto operator<=>(const Boundary&) const = default;
};

struct Message {
  bool send;
  int stage;
  Boundary tensor;
};

struct Instruction {
  Op op;
  int target = 0;  ///< A unit for Gather, Release and Reduce; a segment for Forward, Backward, Weights and Route.
  int pass = 0;
  std::vector<Message> messages = {};
};

struct RankPlan {
  Layout layout;
  int rank = 0;
  int stage = 0;
  int tp_index = 0;
  Group pp;
  Group tp;
  int cp_index = 0;
  Group cp;
  Group ep;
  Group balance;                 ///< Sums the experts' counts.
  Range experts;                 ///< Of each layer.
  std::vector<Range> positions;  ///< Of each row.
  Group norm;                    ///< Holds every gradient once.
  std::vector<Range> rows;       ///< Of the global batch, for each pass.
  std::vector<Range> chunks;     ///< The segments of each, on all stages.
  std::vector<int> segments;
  std::vector<Unit> units;
  std::vector<int> unit_of;  ///< For each parameter; -1 if it lives on another stage, or is another rank's expert.
  std::vector<Instruction> program;

  /// Each that it uses, by name, which gives all ranks one order in which to connect.
  std::map<std::string, const Group*> groups() const;

  int64_t row_length() const { return positions.front().size() * std::ssize(positions); }
  int64_t tokens(int pass) const { return rows[pass].size() * row_length(); }
  int64_t step_tokens() const { return (rows.back().end - rows.front().begin) * row_length(); }

  /// This rank's share of a pass's tokens between segments: all of them, or with sp one padded part.
  Range local_tokens(int64_t tokens) const {
    const int64_t part = layout.sp ? round_up(tokens, layout.tp) / layout.tp : tokens;
    return layout.sp ? Range{part * tp_index, part * (tp_index + 1)} : Range{0, part};
  }
};

inline bool needs_survey(const Workload& workload, const Layout& layout) {
  return workload.balances() && !layout.forwards_first();
}

/// Whether a group with this name has ranks of several stages.
bool joins_stages(const std::string& group);

/// The segments of each chunk. Layers that do not divide go to the earlier chunks, since the last also has the head.
std::vector<Range> chunk_segments(const Workload& workload, const Layout& layout);

RankPlan plan_rank(const Workload& workload, const Layout& layout, const Schedule& schedule, int rank);

/// Ranks whose plans differ only in their peers and rows, not in size.
struct RankClass {
  std::vector<int> ranks;
  RankPlan plan;  ///< Of the first.
};

std::vector<RankClass> plan_classes(const Workload& workload, const Layout& layout, const Schedule& schedule);

/// Fills `plan.program` from the rest of the plan.
void write_program(RankPlan& plan, const Workload& workload, const Architecture& model, const Schedule& schedule);

}  // namespace isograd
