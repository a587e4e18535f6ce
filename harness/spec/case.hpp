#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/plan/workload.hpp"
#include "harness/spec/engines.hpp"
#include "harness/spec/layout_string.hpp"
#include "harness/spec/script.hpp"

namespace isograd {

struct Expectation {
  std::string status = "pass";
  Strings findings;  ///< The first finding must be one of these. Empty allows any.
  std::string reason;
};

/// One run of one workload under one layout, with every key resolved and checked.
struct Case {
  std::string id;
  const EngineSpec* engine = nullptr;  ///< Its options are in `config`.
  Workload workload;
  Layout layout;
  /// A resume case trains `resume_step` steps under this layout, saves, and goes on under `layout`.
  std::optional<Layout> resume_from;
  int resume_step = 0;
  int steps = 0;  ///< Traced and judged.
  int warmup_steps = 0;
  int timed_steps = 0;
  bool sketch = false;  ///< Large gradients are traced as sketches, in a trace of version 2.
  Strings whole;        ///< Globs over the parameters whose gradients are traced whole all the same.
  bool gate_balance = false;
  double timeout = 0;
  std::string inject;
  Expectation expect;
  bool optional = false;         ///< Where its engine is not installed, it is expected to be unsupported.
  std::optional<Script> script;  ///< A user's command. Such a case has no workload, and no layout until it has run.

  /// Every key with its value. Resolving it again gives the same case.
  Json config;
  /// The keys whose values are not the defaults.
  Strings chosen;

  /// In other precisions, and on a GPU, the error of PyTorch's log_softmax is too small to matter.
  bool may_have_lossy_softmax(bool on_cpu) const {
    return engine->lossy_sums && on_cpu && workload.precision == Precision::Fp32;
  }
  /// The precision of Muon's iteration.
  Precision orthogonalises_in() const {
    return engine->wide_muon && !is_mixed(workload.precision) ? workload.precision : Precision::Bf16;
  }
  bool sketches(const ParameterSpec& parameter) const;
  int trace_version() const { return sketch ? 2 : 1; }
  const Layout& layout_at(int step) const { return resume_from && step < resume_step ? *resume_from : layout; }
  int world_size() const { return std::max(layout.world_size(), resume_from ? resume_from->world_size() : 1); }
  int processes() const { return is_one_process(*engine, config) ? 1 : world_size(); }
};

const Strings& case_keys();
/// Whether a case with these keys can have that one too.
bool takes_key(const Json& keys, const std::string& key);

/// Gives `keys` the command line's `overrides`, once for each engine that they list. What the keys say of another
/// engine, its options and what to expect of it, is left out, and so is an optional case of another engine.
/// Throws UsageError.
std::vector<Json> with_overrides(const Json& keys, const Json& overrides);

/// Fills in defaults and checks all that can be checked without running, but for whether the fault applies: an override
/// may rule a fault out, and a filter must then be able to leave its case out. Throws UsageError.
Case resolve_case(const Json& keys);

/// The same for a trace's header. Another trainer may give itself any name, and need not have a timed pass.
Case resolve_traced_case(const fs::path& trace, Json keys);

/// Throws UsageError if the workload cannot be cut this way. Chooses the micro-batch count if it is open.
void fit_layout(Layout& layout, const Workload& workload);

/// The case as the judge may know it: without the injected fault and what the suite expects.
Json subject_config(const Case& c);

/// The same without the engine and its options, for another trainer.
Json portable_config(const Case& c);

/// Equal for two cases only if they train the same model on the same data in the same way.
std::string workload_hash(const Case& c);

/// The arguments of `isograd run` that run this case alone, with nothing expected of it.
Strings reproduce_arguments(const Case& c);

}  // namespace isograd
