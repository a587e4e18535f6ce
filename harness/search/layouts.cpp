#include "harness/search/layouts.hpp"

#include <set>

#include "harness/support/error.hpp"

namespace isograd {
namespace {

using Layouts = std::vector<Layout>;

std::vector<int> divisors_of(int64_t number) {
  std::vector<int> divisors;
  for (int divisor = 1; divisor <= number; ++divisor) {
    if (number % divisor == 0) divisors.push_back(divisor);
  }
  return divisors;
}

/// Each layout with each value that `choices` gives for it.
template <class Value, class Choices>
void vary(Layouts& layouts, Value Layout::* field, Choices choices) {
  for (Layout& layout : std::exchange(layouts, {})) {
    for (const Value value : choices(layout)) layouts.emplace_back(layout).*field = value;
  }
}

Layouts meshes_of(int world) {
  Layouts layouts(1);
  for (const AxisSpec& spec : axis_table())
    vary(layouts, spec.degree, [&](const Layout& layout) { return divisors_of(world / layout.world_size()); });
  std::erase_if(layouts, [&](const Layout& layout) { return layout.world_size() != world; });
  return layouts;
}

std::vector<int> degrees_of(const Layout& layout) {
  std::vector<int> degrees;
  for (const AxisSpec& spec : axis_table()) degrees.push_back(layout.degree(spec.axis));
  return degrees;
}

Layouts variants_of(const Layout& mesh, const Workload& workload) {
  const auto switched = [](bool has_use) { return has_use ? std::vector{false, true} : std::vector{false}; };
  Layouts layouts = {mesh};
  vary(layouts, &Layout::zero, [](const Layout& layout) {
    if (layout.shard > 1) return std::vector{1, 2, 3};
    return layout.cp > 1 && layout.replicate == 1 ? std::vector{0, 1, 3} : std::vector{0};
  });
  vary(layouts, &Layout::sp, [&](const Layout& layout) { return switched(layout.tp > 1); });
  vary(layouts, &Layout::ring, [&](const Layout& layout) {
    return layout.cp > 1 && workload.model.has_attention() ? std::vector{true, false} : std::vector{true};
  });
  vary(layouts, &Layout::ep, [&](const Layout& layout) {
    return divisors_of(workload.model.has_experts() ? std::gcd(layout.token_parts(), workload.model.experts.count) : 1);
  });
  if (mesh.pp == 1) return layouts;
  // GPipe has the bubble of 1F1B, and needs more memory.
  vary(layouts, &Layout::schedule, [](const Layout&) {
    return std::vector{ScheduleKind::OneFOneB, ScheduleKind::Interleaved, ScheduleKind::ZeroBubble};
  });
  vary(layouts, &Layout::chunks,
       [](const Layout& layout) { return std::vector{layout.schedule == ScheduleKind::Interleaved ? 2 : 1}; });
  vary(layouts, &Layout::microbatches, [&](const Layout& layout) {
    const auto rows = static_cast<int>(std::max<int64_t>(workload.batch / layout.dp(), 1));
    return std::set{std::min(layout.pp, rows), std::min(2 * layout.pp, rows), std::min(4 * layout.pp, rows)};
  });
  vary(layouts, &Layout::balanced, [&](const Layout&) { return switched(true); });
  return layouts;
}

class Lister {
 public:
  Lister(const LayoutQuery& query, const Calibration& calibration) : query_(query), calibration_(calibration) {}

  LayoutList list() {
    for (const Layout& mesh : promising(meshes_of(query_.world))) {
      for (const Layout& variant : variants_of(mesh, query_.workload)) {
        for (RankedLayout& ranked : made_to_fit(variant)) {
          if (listed_.insert(ranked.layout.text()).second) list_.fitting.push_back(std::move(ranked));
        }
      }
    }
    std::ranges::stable_sort(list_.fitting, {}, [](const RankedLayout& one) { return one.predicted.seconds(); });
    return std::move(list_);
  }

 private:
  Layouts promising(const Layouts& meshes) {
    constexpr size_t most_meshes = 24;
    if (meshes.size() <= most_meshes) return meshes;
    std::multimap<double, Layout> by_time;
    for (const Layout& mesh : meshes) {
      Layout frugal = mesh;
      frugal.zero = mesh.shard > 1 ? 3 : 0;
      frugal.sp = true;
      frugal.ep = query_.workload.model.has_experts()
                      ? std::gcd(mesh.token_parts(), static_cast<int>(query_.workload.model.experts.count))
                      : 1;
      for (const RankedLayout& ranked : made_to_fit(frugal)) by_time.emplace(ranked.predicted.seconds(), mesh);
    }
    Layouts best;
    for (const auto& [seconds, mesh] : by_time) {
      if (best.size() < most_meshes && std::ranges::count(best, degrees_of(mesh), degrees_of) == 0)
        best.push_back(mesh);
    }
    return best;
  }

  /// With the fixed items, in its shortest spelling. Empty if the workload cannot be cut so.
  std::optional<Layout> fitted(const Layout& layout) const {
    try {
      Strings items = layout_items(spell_layout(layout));
      std::erase(items, "single");
      for (const std::string& item : query_.fixed) {
        std::erase_if(items,
                      [&](const std::string& own) { return split(own, '=').front() == split(item, '=').front(); });
        items.push_back(item);
      }
      Layout parsed =
          parse_layout(spell_layout(parse_layout(items.empty() ? "single" : join(items, ","), query_.world)));
      fit_layout(parsed, query_.workload);
      if (!parsed.balanced || !query_.fixed.empty()) return parsed;
      Layout even = parsed;
      even.balanced = false;
      const bool is_the_same = parsed.pp * parsed.chunks <= query_.workload.model.layers &&
                               chunk_segments(query_.workload, even) == chunk_segments(query_.workload, parsed);
      return is_the_same ? std::nullopt : std::optional(parsed);
    } catch (const UsageError&) {
      return std::nullopt;
    }
  }

  /// It, if it fits. Else with the least accumulation that does, with recomputation and without.
  std::vector<RankedLayout> made_to_fit(const Layout& variant) {
    std::vector<RankedLayout> fitting;
    for (const bool recompute : {false, true}) {
      Layout tried = variant;
      tried.recompute = recompute;
      for (std::string last; const std::optional<Layout> layout = fitted(tried); tried.accumulate *= 2) {
        if (std::exchange(last, layout->text()) == layout->text()) break;
        const PredictedMemory memory = fullest_rank(*layout);
        list_.least_memory_bytes = std::min(list_.least_memory_bytes, memory.peak());
        if (memory.peak() - memory.transient > query_.memory_bytes) return fitting;
        if (memory.peak() > query_.memory_bytes) continue;
        fitting.push_back({*layout, predict_step(query_.workload, *layout, calibration_)});
        if (tried.accumulate == 1) return fitting;
        break;
      }
    }
    return fitting;
  }

  PredictedMemory fullest_rank(const Layout& layout) const {
    PredictedMemory fullest;
    for (const RankClass& ranks : plan_classes(query_.workload, layout, make_schedule(layout)))
      fullest = std::ranges::max(fullest, predict_memory(query_.workload, ranks.plan), {}, &PredictedMemory::peak);
    return fullest;
  }

  const LayoutQuery& query_;
  const Calibration& calibration_;
  LayoutList list_;
  std::set<std::string> listed_;
};

}  // namespace

LayoutList list_layouts(const LayoutQuery& query, const Calibration& calibration) {
  return Lister(query, calibration).list();
}

std::vector<RankedLayout> in_order_of_trial(std::vector<RankedLayout> ranked) {
  constexpr double handicap = 0.04;
  std::ranges::stable_sort(ranked, {}, [](const RankedLayout& one) { return one.predicted.seconds(); });
  std::map<std::vector<int>, int> earlier;
  std::map<std::string, double> order;
  for (const auto& [layout, predicted] : ranked)
    order[layout.text()] = predicted.seconds() * (1 + handicap * earlier[degrees_of(layout)]++);
  std::ranges::stable_sort(ranked, {}, [&](const RankedLayout& one) { return order.at(one.layout.text()); });
  return ranked;
}

}  // namespace isograd
