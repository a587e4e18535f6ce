#pragma once

#include "harness/judge/reference/model/choices.hpp"

namespace isograd::judge::model {

/// The subject's fp8 activations and gradients in one step. fp8's rounding would drown a bug, so one device multiplies
/// with these, and each is compared with what one device has at that place. That is at most one product away from the
/// subject's last operands.
class Operands {
 public:
  Operands(const Workload& workload, const Choices& choices) : workload_(workload), choices_(choices) {}

  /// What one rerun had at the operands' places, by site and by each chunk's first token.
  struct Note {
    double excess;      ///< The squares of what the subject's values are off by, beyond their rounding to fp8.
    double squares;     ///< Of the rerun's own.
    at::Tensor sample;  ///< Likewise.
    int64_t size;
  };
  struct Notes {
    std::map<std::string, std::map<int64_t, Note>> sites;
    Strings order;  ///< In which the rerun reached them.
  };

  /// `notes` may be null. It and this must outlive the result.
  reference::Quantiser quantiser(Notes* notes);

  struct Worst {
    double used = 0;
    std::string site;
    std::string what = {};  ///< Ends a sentence about it.
  };
  /// The first site that is past its tolerance, or else the one that is nearest to it.
  Worst compare(const Notes& oracle, const Notes& baseline) const;

 private:
  struct Site {
    at::Tensor tokens;  ///< Ascending, and then one past the batch.
    at::Tensor values;  ///< NaN where no rank gives one.
    at::Tensor slack;   ///< Half the step between fp8 numbers there.
  };

  Site load(const std::string& site, int64_t width);

  const Workload& workload_;
  const Choices& choices_;
  std::map<std::string, Site> kept_;
  int64_t kept_values_ = 0;
  std::set<std::string> underscaled_;  ///< Sites with a scale that is smaller than that of the whole tensor.
};

Finding explain_operand(const Operands::Worst& wrong, int step);

}  // namespace isograd::judge::model
