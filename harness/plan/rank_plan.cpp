#include "harness/plan/rank_plan.hpp"

#include <algorithm>
#include <map>

namespace isograd {
namespace {

/// Parameters share a bucket only if all of this is equal.
struct Treatment {
  bool trainable;
  bool low_precision;
  bool tp_copy;
  bool spans_stages;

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

Bucket empty_bucket(const Treatment& treatment, const Mesh& mesh, const RankPlan& plan) {
  const Layout& layout = plan.layout;
  Bucket bucket;
  bucket.trainable = treatment.trainable;
  bucket.low_precision = treatment.low_precision;
  bucket.spans_stages = treatment.spans_stages;
  bucket.in_norm = !(treatment.tp_copy && plan.tp_index > 0) && !(treatment.spans_stages && plan.stage > 0);
  bucket.copies = mesh.group(plan.rank, {Axis::Replicate});
  // With sp, each tp rank has seen only some tokens. Without it their gradients are equal, but three or more
  // terms may be summed in another order in each dp group, so an average keeps the copies equal to the last bit.
  if (treatment.tp_copy && (layout.sp || layout.dp() > 2)) {
    bucket.copies = mesh.group(plan.rank, {Axis::Replicate, Axis::Tp});
    bucket.scale = layout.sp ? 1 : 1.0 / layout.tp;
  }
  if (treatment.spans_stages) {
    const int twin = mesh.moved(plan.rank, Axis::Pp, layout.pp - 1 - plan.stage);
    for (const int rank : mesh.group(twin, {Axis::Replicate}).ranks) bucket.copies.ranks.push_back(rank);
    std::ranges::sort(bucket.copies.ranks);
    bucket.copies.name = "tied";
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
      const Treatment treatment{
          workload.trains(spec),
          workload.bf16_messages || (workload.precision == Precision::Bf16 && spec.role == Role::Matrix),
          layout.tp > 1 && spec.split_dim < 0, layout.pp > 1 && model.dims.tied && index == 0};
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
    bucket.size = round_up(bucket.size, layout.shard);
    bucket.shard = Range{0, bucket.size}.part(mesh.index(plan.rank, Axis::Shard), layout.shard);
    plan.units[unit].buckets.push_back(std::move(bucket));
  }
}

}  // namespace

RankPlan plan_rank(const Workload& workload, const Layout& layout, const Schedule& schedule, int rank) {
  const Architecture model(workload.model);
  const Mesh mesh(layout);
  RankPlan plan;
  plan.layout = layout;
  plan.rank = rank;
  plan.stage = mesh.index(rank, Axis::Pp);
  plan.replica = mesh.index(rank, Axis::Replicate);
  plan.tp_index = mesh.index(rank, Axis::Tp);
  plan.pp = mesh.group(rank, {Axis::Pp});
  plan.shard = mesh.group(rank, {Axis::Shard});
  plan.tp = mesh.group(rank, {Axis::Tp});
  plan.norm = {"norm", mesh.group(rank, {Axis::Pp, Axis::Shard, Axis::Tp}).ranks};

  const Range rows = Range{0, workload.batch}.part(mesh.dp_index(rank), layout.dp());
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
    const std::tuple key(mesh.index(rank, Axis::Pp), has_extra(workload.batch, mesh.dp_index(rank), layout.dp()),
                         has_extra(workload.model.ffn, tp, layout.tp), has_extra(workload.model.vocab, tp, layout.tp));
    const auto [entry, is_new] = known.try_emplace(key, classes.size());
    if (is_new) classes.push_back({{}, plan_rank(workload, layout, schedule, rank)});
    classes[entry->second].ranks.push_back(rank);
  }
  return classes;
}

}  // namespace isograd
