#pragma once

#include "harness/telemetry/sampler.hpp"
#include "reports/model/result.hpp"

namespace isograd {

/// The mean readings of this host's GPUs, over a job of any length.
class GpuMeans {
 public:
  void sample() {
    for (const GpuReading& gpu : sampler_.nvml() ? sampler_.take().gpus : std::vector<GpuReading>{}) {
      Sums& sums = sums_[gpu.uuid];
      sums = {sums.count + 1, sums.busy + gpu.utilisation.value_or(NAN), sums.watts + gpu.watts.value_or(NAN)};
    }
  }

  /// A CPU rank is busy while it computes.
  void add_to(Verdict& verdict) const {
    double busy = 0;
    for (RankResult& rank : verdict.ranks) {
      rank.power_watts = mean(rank, &Sums::watts);
      rank.device_utilisation = rank.device_uuid ? mean(rank, &Sums::busy) : rank.compute_share;
      busy += rank.device_utilisation.value_or(NAN) / static_cast<double>(verdict.ranks.size());
    }
    if (!verdict.ranks.empty() && !std::isnan(busy)) verdict.metrics.device_utilisation = std::min(busy, 1.0);
  }

 private:
  struct Sums {
    double count = 0;
    double busy = 0;
    double watts = 0;
  };

  std::optional<double> mean(const RankResult& rank, double Sums::* sum) const {
    const auto sums = sums_.find(rank.device_uuid.value_or(""));
    if (sums == sums_.end() || std::isnan(sums->second.*sum)) return std::nullopt;
    return sums->second.*sum / sums->second.count;
  }

  Sampler sampler_;
  std::map<std::string, Sums> sums_;
};

}  // namespace isograd
