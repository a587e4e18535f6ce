#pragma once

#include "harness/plan/cost_step.hpp"
#include "harness/spec/case.hpp"
#include "reports/model/result.hpp"

namespace isograd {

// The axes of the collectives in `tune`'s report, which are not those of its case.
constexpr const char* within_hosts_axis = "within_hosts";
constexpr const char* across_hosts_axis = "across_hosts";

/// Takes the links of a result's collectives, where no larger group has been measured.
void add_links(const CaseResult& result, Calibration& calibration);

/// The rate of products at which the model gives a timed result's compute time.
double fit_flops(const Case& c, const CaseResult& result, Calibration calibration);

struct Calibrated {
  Calibration calibration;
  std::string products_from;  ///< A case's id.
  int ranks = 0;              ///< The most that were measured.
  Strings doubts;
};

/// For predictions of `wanted`. Throws UsageError if the results lack what that needs.
Calibrated calibrate(const std::vector<CaseResult>& results, const Case& wanted);

}  // namespace isograd
