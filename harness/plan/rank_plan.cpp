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
  Format format;
  bool of_experts;
  bool is_orthogonalised;
  std::map<Axis, AxisPlacement, std::greater<>> placements;
  auto operator<=>(const Treatment&) const = default;
};

int64_t segment_parameters(const Architecture& model, int segment) {
  int64_t count = 0;
  for (const int index : model.segments[segment].parameters) count += elements(model.parameters[index].shape);
  return count;
}

bool same_block(const SegmentSpec& a, const SegmentSpec& b) {
  return a.kind == SegmentKind::Attention && b.kind != SegmentKind::Head && a.layer == b.layer;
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
bool splits_norm(const Layout& layout, Axis axis) {
  return !spec_of(axis).splits_tokens() || layout.shards_state(axis) || layout.carved(axis) > 1;
}

Format format_of(const Workload& workload, const ParameterSpec& spec) {
  if (workload.quantises(spec)) return Format::Fp8;
  const bool multiplies = spec.role == Role::Projection || spec.role == Role::Head;
  return workload.bf16_messages || (is_mixed(workload.precision) && multiplies) ? Format::Working : Format::Master;
}

Bucket empty_bucket(const Treatment& treatment, const Mesh& mesh, const RankPlan& plan) {
  using enum AxisPlacement;
  Bucket bucket;
  bucket.trainable = treatment.trainable;
  bucket.format = treatment.format;
  bucket.of_experts = treatment.of_experts;
  bucket.is_orthogonalised = treatment.is_orthogonalised;
  Axes sharded;
  Axes summed;
  int twin = plan.rank;
  for (const Axis axis : mesh.axes()) {
    const AxisPlacement placement = treatment.placements.at(axis);
    const int index = bucket.of_experts ? mesh.index_among_same_experts(plan.rank, axis) : mesh.index(plan.rank, axis);
    if (placement == FlatShard) sharded.push_back(axis);
    if (placement == PartialCopy) summed.push_back(axis);
    // Three or more terms may be summed in another order in each dp group, so an average keeps the copies equal to the
    // last bit.
    if (placement == EqualCopy && plan.layout.token_parts() > 2) {
      summed.push_back(axis);
      bucket.scale /= mesh.size(axis);
    }
    if (placement == TiedEnds) twin = mesh.moved(plan.rank, axis, mesh.size(axis) - 1 - index);
    const bool is_later_copy = index > 0 && placement >= PartialCopy;
    bucket.primary = bucket.primary && !is_later_copy;
    bucket.in_norm = bucket.in_norm && !(is_later_copy && splits_norm(plan.layout, axis));
  }
  const auto along = [&](const Axes& axes) {
    return bucket.of_experts ? mesh.with_same_experts(plan.rank, axes) : mesh.group(plan.rank, axes);
  };
  bucket.shards = along(sharded);
  bucket.copies = along(summed);
  bucket.is_gathered = plan.layout.zero == 3 && bucket.shards.size() > 1;
  bucket.is_scattered = plan.layout.zero >= 2 && bucket.shards.size() > 1;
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
      const ParameterSpec& spec = model.parameters[index];
      const bool is_foreign = spec.expert >= 0 && (spec.expert < plan.experts.begin || spec.expert >= plan.experts.end);
      if (plan.unit_of[index] >= 0 || is_foreign) continue;
      plan.unit_of[index] = unit;
      Treatment treatment{workload.trains(spec),
                          format_of(workload, spec),
                          spec.expert >= 0,
                          workload.optimizer.orthogonalises(spec),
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
  if (spec_of(axis).splits_tokens()) return layout.shards_state(axis) ? FlatShard : PartialCopy;
  if (model.parameters[parameter].split_dim >= 0) return Block;
  // With sp, each rank has seen only some of the tokens.
  return layout.sp || model.parameters[parameter].is_inside ? PartialCopy : EqualCopy;
}

bool joins_stages(const std::string& group) {
  return group == spec_of(Axis::Pp).name || group == tied_group || group == norm_group;
}

std::map<std::string, const Group*> RankPlan::groups() const {
  std::map<std::string, const Group*> named;
  for (const Group* group : {&pp, &tp, &cp, &ep, &balance, &norm}) named.emplace(group->name, group);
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
  plan.cp_index = mesh.index(rank, Axis::Cp);
  plan.cp = mesh.group(rank, {Axis::Cp});
  plan.positions = layout.positions(plan.cp_index, workload.seq_len);
  plan.ep = mesh.expert_group(rank);
  plan.experts = Range{0, model.dims.experts.count}.part(std::ranges::find(plan.ep.ranks, rank) - plan.ep.ranks.begin(),
                                                         layout.ep);
  Axes norm_axes;
  Axes token_axes;
  for (const Axis axis : mesh.axes()) {
    if (splits_norm(layout, axis)) norm_axes.push_back(axis);
    if (spec_of(axis).splits_tokens() && workload.balances()) token_axes.push_back(axis);
  }
  plan.norm = {norm_group, mesh.group(rank, norm_axes).ranks};
  plan.balance = {"balance", mesh.group(rank, token_axes).ranks};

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
  write_program(plan, workload, model, schedule);
  return plan;
}

std::vector<RankClass> plan_classes(const Workload& workload, const Layout& layout, const Schedule& schedule) {
  const Mesh mesh(layout);
  const auto has_extra = [](int64_t size, int index, int parts) { return index < size % parts; };
  std::map<std::tuple<int, bool, bool, bool, bool, bool>, size_t> known;
  std::vector<RankClass> classes;
  for (int rank = 0; rank < layout.world_size(); ++rank) {
    const int tp = mesh.index(rank, Axis::Tp);
    const std::tuple key(mesh.index(rank, Axis::Pp),
                         has_extra(workload.batch, mesh.part(rank, Splits::Rows), layout.dp()),
                         has_extra(workload.model.ffn, tp, layout.tp), has_extra(workload.model.vocab, tp, layout.tp),
                         has_extra(workload.model.experts.shared_ffn, tp, layout.tp),
                         has_extra(workload.model.experts.dense_ffn, tp, layout.tp));
    const auto [entry, is_new] = known.try_emplace(key, classes.size());
    if (is_new) classes.push_back({{}, plan_rank(workload, layout, schedule, rank)});
    classes[entry->second].ranks.push_back(rank);
  }
  return classes;
}

}  // namespace isograd
