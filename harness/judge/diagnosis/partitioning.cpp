#include "harness/judge/diagnosis/partitioning.hpp"

#include "harness/plan/rank_plan.hpp"

namespace isograd::judge {

Partitioning::Partitioning(const Workload& workload, const Layout& layout)
    : degrees(layout.named_degrees()),
      microbatches(layout.microbatches),
      parts(layout.pp * layout.chunks),
      part_noun(layout.chunks > 1 ? "chunk" : "stage"),
      ep(layout.ep),
      cp(layout.cp) {
  const Mesh mesh(layout);
  for (int rank = 0; rank < layout.world_size(); ++rank) stage_of_rank.push_back(mesh.index(rank, Axis::Pp));
  const Architecture model(workload.model);
  const std::vector<Range> chunks = chunk_segments(workload, layout);
  for (int part = 0; part < parts; ++part) {
    const Range segments = chunks[part];
    for (int64_t segment = segments.begin; segment < segments.end; ++segment) {
      for (const int index : model.segments[segment].parameters) {
        const std::string& name = model.parameters[index].name;
        if (model.parameters[index].expert >= 0) experts.insert(name);
        if (part_of.try_emplace(name, part).first->second != part) shared.insert(name);
      }
    }
  }
}

std::optional<std::string> Partitioning::degree_named(double value) const {
  const auto matches = [&](const auto& degree) { return degree.first > 1 && near(value, degree.first); };
  const auto found = std::ranges::find_if(degrees, matches);
  if (found == degrees.end()) return std::nullopt;
  // The numbers cannot tell the two apart.
  const std::string of_context = "the " + spec_of(Axis::Cp).name + " degree";
  return cp == found->first && found->second != of_context ? found->second + " and " + of_context : found->second;
}

}  // namespace isograd::judge
