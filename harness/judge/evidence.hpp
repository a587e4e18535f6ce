#pragma once

#include <functional>

#include "harness/judge/diagnosis/partitioning.hpp"
#include "harness/plan/mesh.hpp"
#include "harness/trace/pieces.hpp"
#include "reports/model/findings.hpp"

namespace isograd::judge {

using Names = Strings;

/// A span of one flattened gradient as one device computes it, in fp64 on the CPU.
struct Slice {
  const std::string& name;
  int64_t size;  ///< Of the whole tensor.
  Range span;
  at::Tensor oracle;
  std::vector<at::Tensor> reruns = {};  ///< They differ from the oracle by rounding alone.
};

/// Computes a step's gradients, and hands them over a slice at a time. A tensor's slices follow each other in order.
using Visit = std::function<void(const Slice&)>;
using Gradients = std::function<void(const Visit&)>;

/// The best multiple of a candidate for some of the subject's values, and what is left over.
struct Fit {
  static Fit of(const at::Tensor& subject, const at::Tensor& candidate);
  /// What is left is kept beside each part's own factor. From the sums alone, it would be lost to cancellation.
  void add(const Fit& other);

  double factor() const { return squares > 0 ? along / squares : 0; }
  /// Of that multiple.
  double size() const { return std::abs(factor()) * std::sqrt(squares); }

  double along = 0;
  double squares = 0;
  double residual = 0;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(along, squares, residual); }
};

/// Another way of weighing the batch, with the gradients that one device gets from it.
struct Hypothesis {
  Code code;
  std::string message;
  Gradients gradients;
  std::optional<Fit> fit = {};  ///< In their place, if the trace has only this.
};

/// Which ranks' copies of a tensor must be equal to the last bit.
struct Copies {
  std::optional<Mesh> mesh;
  /// For each rank, a number that it shares with the ranks that read the same rows. Empty demands equal bits of all.
  std::vector<int> readers;
};

/// One step of the subject, whatever the model.
struct Evidence {
  int step;
  const trace::PieceReader& pieces;
  Names parameters;  ///< In the model's order.
  Names names;       ///< Those with gradients.
  const char* kind;  ///< Of the gradients' pieces.
  Partitioning partitioning;
  Copies copies;
  Copies copies_after;         ///< A resume case has another layout after the step.
  uint64_t seed = 0;           ///< Of the sketches.
  bool loss_is_right = false;  ///< False if that is not known.
  double loss_scale = 1;

  std::string key(const std::string& name) const;
  const Shape& shape(const std::string& name) const;
  /// In fp64. Zero where the subject has none: to an optimizer, no gradient is the nearest thing to that.
  at::Tensor gradient(const std::string& name, Range span) const;
};

inline std::string piece_key(const char* kind, const std::string& name) { return kind + ("/" + name); }
inline std::string parameter_key(const std::string& name) { return piece_key(trace::parameter_kind, name); }

/// Adds the ranks that hold an element of a tensor for which `marked`, which starts at element `first`, is true.
void add_holders(std::set<int>& ranks, const trace::PieceReader& pieces, const std::string& key,
                 const at::Tensor& marked, int64_t first = 0);
/// Adds all that hold any of it.
void add_holders(std::set<int>& ranks, const trace::PieceReader& pieces, const std::string& key);
void add_holders(std::set<int>& ranks, const trace::Part& part);
/// Where a part's values lie in the flattened tensor.
inline at::Tensor places_of(const trace::Part& part, const Shape& shape) {
  return trace::places_of(at::arange(part.region.range.size()), part.region, shape);
}
inline std::vector<int> listed(const std::set<int>& ranks) { return {ranks.begin(), ranks.end()}; }

inline double l2(const at::Tensor& tensor) { return at::linalg_vector_norm(tensor.to(at::kDouble)).item<double>(); }
inline double inner_product(const at::Tensor& a, const at::Tensor& b) {
  return at::dot(a.flatten().to(at::kDouble), b.flatten().to(at::kDouble)).item<double>();
}
/// Unlike std::max, this keeps a NaN.
inline void raise_to(double& most, double value) { most = most >= value || std::isnan(most) ? most : value; }

}  // namespace isograd::judge
