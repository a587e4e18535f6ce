#include "harness/judge/evidence.hpp"

namespace isograd::judge {

Fit Fit::of(const at::Tensor& subject, const at::Tensor& candidate) {
  Fit fit{inner_product(subject, candidate), inner_product(candidate, candidate)};
  fit.residual = l2(subject.sub(candidate, fit.factor()));
  return fit;
}

void Fit::add(const Fit& other) {
  const Fit own = *this;
  along += other.along;
  squares += other.squares;
  const auto left = [&](const Fit& part) {
    return std::hypot(part.residual, (part.factor() - factor()) * std::sqrt(part.squares));
  };
  residual = std::hypot(left(own), left(other));
}

std::string Evidence::key(const std::string& name) const { return piece_key(kind, name); }

const Shape& Evidence::shape(const std::string& name) const { return pieces.entries().at(parameter_key(name)).shape; }

at::Tensor Evidence::gradient(const std::string& name, Range span) const {
  if (!pieces.entries().contains(key(name))) return at::zeros({span.size()}, at::kDouble);
  return pieces.read(key(name), span).to(at::kDouble);
}

void add_holders(std::set<int>& ranks, const trace::Part& part) {
  for (const trace::Part::Holder& holder : part.holders) ranks.insert(holder.rank);
}

void add_holders(std::set<int>& ranks, const trace::PieceReader& pieces, const std::string& key) {
  if (!pieces.entries().contains(key)) return;
  for (const trace::Part& part : pieces.entries().at(key).parts) add_holders(ranks, part);
}

void add_holders(std::set<int>& ranks, const trace::PieceReader& pieces, const std::string& key,
                 const at::Tensor& marked, int64_t first) {
  if (!pieces.entries().contains(key) || !marked.any().item<bool>()) return;
  const auto& [shape, parts] = pieces.entries().at(key);
  for (const trace::Part& part : parts) {
    const trace::Region inside = trace::clip(part.region, shape, {first, first + marked.numel()});
    if (trace::extract(marked.contiguous(), inside, shape, first).any().item<bool>()) add_holders(ranks, part);
  }
}

}  // namespace isograd::judge
