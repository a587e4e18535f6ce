#include "harness/judge/reference/model/subject.hpp"

namespace isograd::judge {

Subject::Subject(fs::path folder, trace::Header header)
    : folder(std::move(folder)),
      header(std::move(header)),
      c(resolve_traced_case(this->folder, this->header.config)),
      model(c.workload.model) {
  for (const ParameterSpec& spec : model.parameters) indices_.emplace(spec.name, indices_.size());
}

std::vector<trace::Manifest> Subject::manifests(int step) const {
  std::vector<trace::Manifest> all(c.layout_at(step).world_size());
  for (int rank = 0; rank < std::ssize(all); ++rank)
    all[rank] = trace::read_manifest(trace::step_folder(folder, step), rank);
  return all;
}

std::vector<std::vector<trace::Manifest>> Subject::timed_steps() const {
  if (c.timed_steps == 0) return {};
  Round round(folder, c);
  std::ranges::move(round.steps, std::back_inserter(round.warmup));
  return round.warmup;
}

Strings Subject::names(const char* kind) const {
  const bool all = std::string_view(kind) == trace::parameter_kind;
  Strings result;
  for (const ParameterSpec& spec : model.parameters) {
    if (all || c.workload.trains(spec)) result.push_back(spec.name);
  }
  return result;
}

double global_loss(const std::vector<trace::Manifest>& manifests) {
  double sum = 0;
  int64_t tokens = 0;
  for (const trace::Manifest& manifest : manifests) {
    sum += manifest.loss_sum;
    tokens += manifest.loss_tokens;
  }
  return sum / static_cast<double>(tokens);
}

}  // namespace isograd::judge
