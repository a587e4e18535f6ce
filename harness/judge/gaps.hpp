#pragma once

#include "harness/judge/evidence.hpp"
#include "harness/trace/sketch.hpp"

// From gradients, a slice at a time, to the few numbers for each tensor that the checks need.

namespace isograd::judge {

/// Sets one of the subject's gradients beside one device's, in whichever form the trace has it.
class Pairing {
 public:
  struct Pair {
    at::Tensor subject;
    at::Tensor oracle;
  };

  Pairing(const Evidence& evidence, const std::string& name);

  bool is_sketched() const { return sketcher_.has_value(); }
  /// The elements of a slice that the trace has: all, or the sample's. It must get each slice once.
  Pair elements(const Slice& slice);
  /// Once it has had them all: each part's sketches, flat, and scaled so that their norms estimate the parts'.
  const std::vector<Pair>& part_sketches() const { return sketches_; }
  /// Their sums.
  Pair sketches() const;

 private:
  const Evidence& evidence_;
  std::string name_;
  std::optional<trace::Sketcher> sketcher_;
  at::Tensor sample_;
  std::vector<Pair> sketches_;
};

/// How far one gradient is from the oracle's.
struct Distance {
  void add(const at::Tensor& values, const at::Tensor& oracle);
  double l2() const { return std::sqrt(squares); }

  double squares = 0;
  double element = 0;  ///< The largest.
  double along = 0;    ///< ⟨gradient - oracle, oracle⟩.

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(squares, element, along); }
};

struct TensorGaps {
  int64_t size = 0;
  // Sums over thousands of slices must be good to a few units of fp64's last place.
  long double oracle_squares = 0;
  long double subject_squares = 0;
  double oracle_largest = 0;
  std::vector<Distance> reruns;
  Distance subject = {};
  bool sketched = false;  ///< The subject's distance is then an estimate, and its largest element the sample's.

  double norm() const { return std::sqrt(static_cast<double>(oracle_squares)); }
};

using Gaps = std::map<std::string, TensorGaps>;

/// Of the reruns, and of the subject unless that is null.
Gaps measure(const Gradients& gradients, const Evidence* subject);

/// The norm of the subject's whole gradient.
double subject_norm(const Gaps& gaps);

}  // namespace isograd::judge
