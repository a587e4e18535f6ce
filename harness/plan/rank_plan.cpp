#include "harness/plan/rank_plan.hpp"

#include <algorithm>
#include <map>

namespace isograd {
namespace {

constexpr const char* norm_group = "norm";
constexpr const char* tied_group = "tied";

/// Parameters share a bucket only if all of this is equal.
struct Treatment {
  bool trainable;
  bool low_precision;
  std::map<Axis, AxisPlacement, std::greater<>> placements;
  auto operator<=>(const Treatment&) const = default;
};

int64_t segment_parameters(const Architecture& model, int segment) {
  int64_t count = 0;
  for (const int index : model.segments[segment].parameters) count += elements(model.parameters[index].shape);
  return count;
}

bool same_block(const SegmentSpec& a, const SegmentSpec& b) {
  return a.kind == SegmentKind::Attention && b.kind == SegmentKind::FeedForward && a.layer == b.layer;
}

std::vector<Unit> cut_units(const Architecture& model, const Layout& layout, const std::vector<int>& segments) {
  std::vector<Unit> units;
  int64_t size = 0;
  for (const int segment : segments) {
    const bool joins =
        !units.empty() && (layout.wrap == Wrap::Whole || (layout.wrap == Wrap::Size && size < layout.wrap_size) ||
                           (layout.wrap == Wrap::Block &&
                            same_block(model.segments[units.back().segments.back()], model.segments[segment])));
    if (!joins) {
      units.emplace_back();
      size = 0;
    }
    units.back().segments.push_back(segment);
    size += segment_parameters(model, segment);
  }
  if (units.size() > 1 && size < layout.wrap_size) {
    const std::vector<int> rest = units.back().segments;
    units.pop_back();
    units.back().segments.insert(units.back().segments.end(), rest.begin(), rest.end());
  }
  return units;
}

/// Along any other axis, every rank has the same reduced gradients, and so the same norm.
bool splits_norm(Axis axis) { return spec_of(axis).splits != Splits::Rows || spec_of(axis).shards_state; }

Bucket empty_bucket(const Treatment& treatment, const Mesh& mesh, const RankPlan& plan) {
  using enum AxisPlacement;
  Bucket bucket;
  bucket.trainable = treatment.trainable;
  bucket.low_precision = treatment.low_precision;
  Axes sharded;
  Axes summed;
  int twin = plan.rank;
  for (const Axis axis : mesh.axes()) {
    const AxisPlacement placement = treatment.placements.at(axis);
    const int index = mesh.index(plan.rank, axis);
    if (placement == FlatShard) sharded.push_back(axis);
    if (placement == PartialCopy) summed.push_back(axis);
    // Three or more terms may be summed in another order in each dp group, so an average keeps the copies equal to the
    // last bit.
    if (placement == EqualCopy && plan.layout.dp() > 2) {
      summed.push_back(axis);
      bucket.scale /= mesh.size(axis);
    }
    if (placement == TiedEnds) twin = mesh.moved(plan.rank, axis, mesh.size(axis) - 1 - index);
    const bool is_later_copy = index > 0 && placement >= PartialCopy;
    bucket.primary = bucket.primary && !is_later_copy;
    bucket.in_norm = bucket.in_norm && !(is_later_copy && splits_norm(axis));
  }
  bucket.shards = mesh.group(plan.rank, sharded);
  bucket.copies = mesh.group(plan.rank, summed);
  bucket.spans_stages = twin != plan.rank;
  if (bucket.spans_stages) {
    append(bucket.copies.ranks, mesh.grid(twin, summed));
    std::ranges::sort(bucket.copies.ranks);
    bucket.copies.name = tied_group;
  }
  return bucket;
}

void fill_buckets(RankPlan& plan, int unit, const Workload& workload, const Architecture& model, const Mesh& mesh) {
  const Layout& layout = plan.layout;
  std::map<Treatment, Bucket> buckets;
  for (const int segment : plan.units[unit].segments) {
    // With the biases last, the input projections' weights lie end to end, and one product serves them all.
    std::vector<int> parameters = model.segments[segment].parameters;
    std::ranges::stable_partition(parameters, [&](int index) { return model.parameters[index].role != Role::Bias; });
    for (const int index : parameters) {
      if (plan.unit_of[index] >= 0) continue;
      plan.unit_of[index] = unit;
      const ParameterSpec& spec = model.parameters[index];
      Treatment treatment{
          workload.trains(spec),
          workload.bf16_messages || (workload.precision == Precision::Bf16 && spec.role == Role::Matrix),
          {}};
      for (const Axis axis : mesh.axes()) treatment.placements[axis] = place_parameter(model, index, layout, axis);
      if (!buckets.contains(treatment)) buckets[treatment] = empty_bucket(treatment, mesh, plan);
      Bucket& bucket = buckets[treatment];
      Box box = spec.tensor_parallel_box(plan.tp_index, layout.tp);
      const Range place{bucket.size, bucket.size + elements(box.extent)};
      bucket.slots.push_back({index, std::move(box), place, spec.decays()});
      // Matrix kernels are slower on unaligned data.
      bucket.size = round_up(place.end, 16);
    }
  }
  for (auto& [treatment, bucket] : buckets) {
    const std::vector<int>& holders = bucket.shards.ranks;
    bucket.size = round_up(bucket.size, std::ssize(holders));
    bucket.shard =
        Range{0, bucket.size}.part(std::ranges::find(holders, plan.rank) - holders.begin(), std::ssize(holders));
    plan.units[unit].buckets.push_back(std::move(bucket));
  }
}

}  // namespace

AxisPlacement place_parameter(const Architecture& model, int parameter, const Layout& layout, Axis axis) {
  using enum AxisPlacement;
  if (spec_of(axis).splits == Splits::Layers) return model.dims.tied && parameter == 0 ? TiedEnds : Single;
  if (spec_of(axis).splits == Splits::Rows) return spec_of(axis).shards_state ? FlatShard : PartialCopy;
  if (model.parameters[parameter].split_dim >= 0) return Block;
  // With sp, each rank has seen only some of the tokens.
  return layout.sp ? PartialCopy : EqualCopy;
}

bool joins_stages(const std::string& group) {
  return group == spec_of(Axis::Pp).name || group == tied_group || group == norm_group;
}

std::map<std::string, const Group*> RankPlan::groups() const {
  std::map<std::string, const Group*> named = {{pp.name, &pp}, {tp.name, &tp}, {norm.name, &norm}};
  for (const Unit& unit : units) {
    for (const Bucket& bucket : unit.buckets)
      named.insert({{bucket.shards.name, &bucket.shards}, {bucket.copies.name, &bucket.copies}});
  }
  return named;
}

RankPlan plan_rank(const Workload& workload, const Layout& layout, const Schedule& schedule, int rank) {
  const Architecture model(workload.model);
  const Mesh mesh(layout);
  RankPlan plan;
  plan.layout = layout;
  plan.rank = rank;
  plan.stage = mesh.index(rank, Axis::Pp);
  plan.tp_index = mesh.index(rank, Axis::Tp);
  plan.pp = mesh.group(rank, {Axis::Pp});
  plan.tp = mesh.group(rank, {Axis::Tp});
  Axes norm_axes;
  std::ranges::copy_if(mesh.axes(), std::back_inserter(norm_axes), splits_norm);
  plan.norm = {norm_group, mesh.group(rank, norm_axes).ranks};

  const Range rows = Range{0, workload.batch}.part(mesh.part(rank, Splits::Rows), layout.dp());
  for (int pass = 0; pass < layout.passes(); ++pass) plan.rows.push_back(rows.part(pass, layout.passes()));

  plan.chunks = chunk_segments(workload, layout);
  for (int chunk = plan.stage; chunk < schedule.chunks; chunk += layout.pp) {
    const Range segments = plan.chunks[chunk];
    for (auto segment = static_cast<int>(segments.begin); segment < segments.end; ++segment)
      plan.segments.push_back(segment);
  }
  plan.units = cut_units(model, layout, plan.segments);
  plan.unit_of.assign(model.parameters.size(), -1);
  for (int unit = 0; unit < std::ssize(plan.units); ++unit) fill_buckets(plan, unit, workload, model, mesh);
  write_program(plan, model, schedule);
  return plan;
}

std::vector<RankClass> plan_classes(const Workload& workload, const Layout& layout, const Schedule& schedule) {
  const Mesh mesh(layout);
  const auto has_extra = [](int64_t size, int index, int parts) { return index < size % parts; };
  std::map<std::tuple<int, bool, bool, bool>, size_t> known;
  std::vector<RankClass> classes;
  for (int rank = 0; rank < layout.world_size(); ++rank) {
    const int tp = mesh.index(rank, Axis::Tp);
    const std::tuple key(mesh.index(rank, Axis::Pp),
                         has_extra(workload.batch, mesh.part(rank, Splits::Rows), layout.dp()),
                         has_extra(workload.model.ffn, tp, layout.tp), has_extra(workload.model.vocab, tp, layout.tp));
    const auto [entry, is_new] = known.try_emplace(key, classes.size());
    if (is_new) classes.push_back({{}, plan_rank(workload, layout, schedule, rank)});
    classes[entry->second].ranks.push_back(rank);
  }
  return classes;
}

}  // namespace isograd
