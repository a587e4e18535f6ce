#include "harness/judge/gaps.hpp"

namespace isograd::judge {

Pairing::Pairing(const Evidence& evidence, const std::string& name) : evidence_(evidence), name_(name) {
  const std::string key = evidence.key(name);
  if (!evidence.pieces.is_sketched(key)) return;
  sample_ = evidence.pieces.sample(key, sketcher_.emplace(evidence.seed, name, evidence.shape(name)));
  for (const trace::Part& part : evidence.pieces.entries().at(key).parts) {
    const at::Tensor own = evidence.pieces.sketch(key, part).flatten() / trace::sketch_size;
    sketches_.push_back({own, at::zeros_like(own)});
  }
}

Pairing::Pair Pairing::elements(const Slice& slice) {
  if (!sketcher_) return {evidence_.gradient(name_, slice.span), slice.oracle};
  const auto& [shape, parts] = evidence_.pieces.entries().at(evidence_.key(name_));
  for (size_t i = 0; i < parts.size(); ++i) {
    const trace::Region inside = trace::clip(parts[i].region, shape, slice.span);
    if (inside.range.size() == 0) continue;
    const at::Tensor values = trace::extract(slice.oracle, inside, shape, slice.span.begin);
    sketches_[i].oracle.add_(sketcher_->sketch(values, inside).flatten(), 1.0 / trace::sketch_size);
  }
  const trace::Sketcher::Sample sample = sketcher_->sample({{0, 0}, shape, slice.span});
  return {sample_.index_select(0, sample.stretches), slice.oracle.index_select(0, sample.offsets)};
}

Pairing::Pair Pairing::sketches() const {
  Pair sum{at::zeros_like(sketches_.front().subject), at::zeros_like(sketches_.front().subject)};
  for (const Pair& part : sketches_) {
    sum.subject.add_(part.subject);
    sum.oracle.add_(part.oracle);
  }
  return sum;
}

void Distance::add(const at::Tensor& values, const at::Tensor& oracle) {
  if (oracle.numel() == 0) return;
  const at::Tensor error = values - oracle;
  squares += inner_product(error, error);
  along += inner_product(error, oracle);
  raise_to(element, error.abs_().max().item<double>());
}

namespace {

void measure_subject(const Evidence& evidence, Pairing& pairing, const Slice& slice, TensorGaps& gaps) {
  const Pairing::Pair elements = pairing.elements(slice);
  gaps.subject.add(elements.subject, elements.oracle);
  gaps.sketched = pairing.is_sketched();
  if (!gaps.sketched) gaps.subject_squares += trace::sum_of_squares(elements.subject);
  if (!gaps.sketched || slice.span.end < slice.size) return;
  const Pairing::Pair sketches = pairing.sketches();
  gaps.subject.squares = trace::sum_of_squares(sketches.subject - sketches.oracle);
  for (const trace::Part& part : evidence.pieces.entries().at(evidence.key(slice.name)).parts)
    gaps.subject_squares += evidence.pieces.squares(evidence.key(slice.name), part);
  // Both norms are exact, so the estimate enters the scale only in the second order.
  gaps.subject.along = (static_cast<double>(gaps.subject_squares - gaps.oracle_squares) - gaps.subject.squares) / 2;
}

}  // namespace

Gaps measure(const Gradients& gradients, const Evidence* subject) {
  Gaps all;
  std::optional<Pairing> pairing;
  gradients([&](const Slice& slice) {
    TensorGaps& gaps = all[slice.name];
    gaps.size = slice.size;
    gaps.oracle_squares += trace::sum_of_squares(slice.oracle);
    raise_to(gaps.oracle_largest, slice.oracle.abs().max().item<double>());
    gaps.reruns.resize(slice.reruns.size());
    for (size_t i = 0; i < slice.reruns.size(); ++i) gaps.reruns[i].add(slice.reruns[i], slice.oracle);
    if (subject == nullptr) return;
    if (slice.span.begin == 0 || !pairing) pairing.emplace(*subject, slice.name);
    measure_subject(*subject, *pairing, slice, gaps);
  });
  return all;
}

double subject_norm(const Gaps& gaps) {
  long double squares = 0;
  for (const auto& [name, tensor] : gaps) squares += tensor.subject_squares;
  return std::sqrt(static_cast<double>(squares));
}

}  // namespace isograd::judge
