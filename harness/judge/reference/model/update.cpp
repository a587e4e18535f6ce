#include "harness/judge/reference/model/update.hpp"

#include "harness/support/slices.hpp"
#include "reference/muon.hpp"

namespace isograd::judge::model {
namespace {

double clipping_norm(const Step& step, double unreported) {
  for (const trace::Manifest& manifest : step.pieces.manifests()) {
    if (manifest.clipping) return manifest.clipping->norm;
  }
  return unreported;
}

}  // namespace

Update::Update(const Step& step, const trace::PieceReader& after, reference::Optimizer& optimizer, double norm)
    : step_(step),
      after_(after),
      optimizer_(optimizer),
      settings_(step.subject.c.workload.optimizer),
      clip_factor_(reference::clip_factor(settings_, clipping_norm(step, norm))) {}

reference::UpdateRule Update::rule(const Input& input, const std::optional<Variant>& variant) const {
  const Variant change = variant.value_or(Variant{});
  const reference::UpdateRule right = optimizer_.rule(input);
  return {settings_.lr_at(step_.index + change.lr_shift), right.count + change.count_shift,
          right.decays != change.decay_swapped};
}

at::Tensor Update::updated(const Input& input, const std::optional<Variant>& variant) {
  return optimizer_.updated(input, variant ? optimizer_.absorbed(input) : optimizer_.absorb(input),
                            rule(input, variant));
}

at::Tensor Update::tolerance(const at::Tensor& before) const {
  return update_tolerance(step_.precision(), before, settings_.lr_at(step_.index));
}

void Update::add(UpdateError& error, const std::string& name, const at::Tensor& shares, int64_t first) const {
  const auto used = shares.max().item<double>();
  raise_to(error.used, used);
  if (!(used <= 1)) add_holders(error.ranks, after_, parameter_key(name), shares.le(1).logical_not(), first);
}

UpdateError Update::compare(const std::string& name, const std::optional<Variant>& variant) {
  const ParameterSpec& spec = step_.subject.parameter(name);
  if (step_.pieces.is_sketched(step_.evidence.key(name))) return compare_sketched(spec, variant);
  const int64_t size = elements(spec.shape);
  const bool trains = step_.subject.c.workload.trains(spec);
  if (trains && settings_.orthogonalises(spec)) return compare_orthogonalised(spec, variant);
  UpdateError error;
  for (const Range& span : slices_of({0, size})) {
    const at::Tensor before = step_.parameters(spec, span).to(at::kDouble);
    const at::Tensor after = after_.read(parameter_key(name), span).to(at::kDouble);
    if (!trains) {
      add(error, name, at::zeros_like(before).masked_fill_(after.ne(before), INFINITY), span.begin);
      continue;
    }
    const Input input{name,
                      size,
                      span,
                      spec.decays(),
                      step_.index,
                      before,
                      step_.evidence.gradient(name, span) * clip_factor_,
                      step_.skipped};
    add(error, name, updated(input, variant).sub_(after).abs_().div_(tolerance(before)), span.begin);
  }
  return error;
}

/// The sample's elements are held to the rule. A wrong value elsewhere would become the next step's anchor, so all
/// elements get what can be checked without their gradients: Adam cannot move one far, and SGD is linear, so it moves a
/// sketch as it moves the matrix.
UpdateError Update::compare_sketched(const ParameterSpec& spec, const std::optional<Variant>& variant) {
  const std::string& name = spec.name;
  const std::string key = step_.evidence.key(name);
  const trace::Sketcher sketcher(step_.evidence.seed, name, spec.shape);
  const at::Tensor gradients = step_.pieces.sample(key, sketcher) * clip_factor_;
  const bool is_linear = settings_.kind == OptimizerKind::Sgd;
  const at::Tensor zeros = at::zeros({trace::sketch_size * trace::sketch_size}, at::kDouble);
  const Input whole{"sketch " + name, zeros.numel(), {0, zeros.numel()}, spec.decays(),
                    step_.index,      zeros.clone(), zeros.clone(),      step_.skipped};
  const reference::UpdateRule applied = rule(whole, variant);
  const at::Tensor moves = zeros.clone();
  double tolerated = 0;
  int64_t sampled = 0;
  UpdateError error;
  for (const Range& span : slices_of({0, elements(spec.shape)})) {
    const at::Tensor before = step_.parameters(spec, span).to(at::kDouble);
    const at::Tensor after = after_.read(parameter_key(name), span).to(at::kDouble);
    const at::Tensor allowed = tolerance(before);
    const trace::Region region{{0, 0}, spec.shape, span};
    at::Tensor shares = at::zeros_like(before);
    if (is_linear) {
      whole.parameter.add_(sketcher.sketch(before, region).flatten());
      moves.add_(sketcher.sketch(after - before, region).flatten());
      tolerated = std::hypot(tolerated, l2(allowed));
    } else {
      const double kept = 1 - applied.lr * (applied.decays ? settings_.weight_decay : 0);
      // A wrong count could move it farther, and is for the sample to show.
      const double longest =
          variant && variant->count_shift != 0 ? INFINITY : applied.lr * longest_adam_step(applied.count);
      shares = after.sub(before, kept).abs_().sub_(longest).div_(allowed).clamp_min_(0);
    }
    const at::Tensor offsets = sketcher.sample(region).offsets;
    const Range part{sampled, sampled + offsets.numel()};
    sampled = part.end;
    const Input input{name,
                      gradients.numel(),
                      part,
                      spec.decays(),
                      step_.index,
                      before.index_select(0, offsets),
                      gradients.narrow(0, part.begin, part.size()),
                      step_.skipped};
    const at::Tensor errors = updated(input, variant).sub_(after.index_select(0, offsets)).abs_();
    add(error, name, shares.index_copy_(0, offsets, errors.div_(allowed.index_select(0, offsets))), span.begin);
  }
  if (!is_linear) return error;
  for (const trace::Part& part : step_.pieces.entries().at(key).parts)
    whole.gradient.add_(step_.pieces.sketch(key, part).flatten(), clip_factor_);
  raise_to(error.used, l2(updated(whole, variant) - whole.parameter - moves) / trace::sketch_size / tolerated);
  if (!(error.used <= 1) && error.ranks.empty()) add_holders(error.ranks, after_, parameter_key(name));
  return error;
}

/// The iteration magnifies the rounding of a direction's small singular values hundreds of times, so its yardstick is
/// measured: by the same iteration in the precision that the subject's has.
UpdateError Update::compare_orthogonalised(const ParameterSpec& spec, const std::optional<Variant>& variant) {
  const Range all{0, elements(spec.shape)};
  const at::Tensor before = step_.parameters(spec, all).to(at::kDouble);
  const Input input{spec.name,
                    all.size(),
                    all,
                    spec.decays(),
                    step_.index,
                    before,
                    step_.evidence.gradient(spec.name, all) * clip_factor_,
                    step_.skipped,
                    spec.shape};
  const at::Tensor errors = updated(input, variant).sub_(after_.read(parameter_key(spec.name), all));
  const at::Tensor direction =
      reference::muon_direction(optimizer_.absorbed(input).first, input.gradient).view(spec.shape);
  const double lr = rule(input, variant).lr;
  const auto move = [&](const at::Tensor& values, Precision precision) {
    if (!variant || !variant->by_pieces)
      return reference::orthogonalise(values, precision).to(at::kDouble).flatten() * lr;
    at::Tensor moves = at::zeros_like(before);
    for (const trace::Part& part : step_.pieces.entries().at(parameter_key(spec.name)).parts) {
      const at::Tensor places = places_of(part, spec.shape);
      const at::Tensor own =
          values.new_zeros({all.size()}).index_copy_(0, places, values.take(places)).view(spec.shape);
      moves.index_copy_(0, places, reference::orthogonalise(own, precision).take(places).to(at::kDouble) * lr);
    }
    return moves;
  };
  if (variant && variant->by_pieces)
    errors.add_(reference::orthogonalise(direction, Precision::Fp64).flatten(), lr)
        .sub_(move(direction, Precision::Fp64));
  const Precision precision = step_.subject.c.orthogonalises_in();
  const Parameters exact = [&](const ParameterSpec& /*spec*/, Range /*span*/) { return direction.flatten(); };
  const at::Tensor usual = tolerance(before);
  Distance rounding;
  UpdateError error;
  for (int draw = 0; draw <= further_baselines; ++draw) {
    const at::Tensor values = nudged(exact, draw == 0 ? 0 : baseline_eps(precision), draw)(spec, all).view(spec.shape);
    const at::Tensor gap = move(values.to(at::kFloat), baseline_of(precision))
                               .sub_(move(values, Precision::Fp64))
                               .mul_(k * yardstick_scale(precision));
    raise_to(rounding.squares, inner_product(gap, gap));
    raise_to(rounding.element, gap.abs().max().item<double>());
    error = {};
    add(error, spec.name, errors.abs().div_(usual + rounding.element), 0);
    raise_to(error.used, l2(errors) / (l2(usual) + rounding.l2()));
    // Only a miss is worth another draw.
    if (error.used <= 1) return error;
  }
  add_holders(error.ranks, after_, parameter_key(spec.name));
  return error;
}

bool is_unchanged(const Step& step, const trace::PieceReader& after, const std::string& name) {
  const ParameterSpec& spec = step.subject.parameter(name);
  return std::ranges::all_of(slices_of({0, elements(spec.shape)}), [&](Range span) {
    return after.read(parameter_key(name), span).to(at::kDouble).equal(step.parameters(spec, span).to(at::kDouble));
  });
}

std::string Update::cause(const Names& failing) {
  const Case& c = step_.subject.c;
  const auto all_failing = [&](auto holds) { return std::ranges::all_of(failing, holds); };
  if (all_failing([&](const std::string& name) { return !c.workload.trains(step_.subject.parameter(name)); }))
    return "They are frozen, and must not change.";
  if (all_failing([&](const std::string& name) { return is_unchanged(step_, after_, name); })) {
    const std::set<std::string> unused = unused_experts(step_);
    return all_failing([&](const std::string& name) { return unused.contains(name); })
               ? "They are idle experts, which got no token, and did not change at all. Weight decay and momentum "
                 "still apply: give them gradients of zero, and not None."
               : "They did not change at all.";
  }

  const bool is_resumed = c.resume_from && step_.index == c.resume_step;
  std::vector<std::pair<Variant, std::string>> hypotheses = {
      {{.decay_swapped = true},
       step_.subject.parameter(failing.front()).decays()
           ? "They match an update without weight decay."
           : "They match an update with weight decay, which norms and biases must not get; a flat buffer probably lost "
             "the parameter groups."},
      {{.lr_shift = 1},
       "They match an update with the next step's learning rate, so the schedule runs one step ahead."},
      {{.lr_shift = -1},
       "They match an update with the previous step's learning rate, so the schedule runs one step behind."}};
  if (settings_.kind == OptimizerKind::Muon)
    hypotheses.emplace_back(
        Variant{.by_pieces = true},
        "They match Muon on each rank's own shard. It must gather the whole matrix before it orthogonalises.");
  const int updates = step_.index - step_.skipped;
  for (const int shift : std::set{-updates, -1, 1}) {
    if (shift == 0 || updates + shift < 0) continue;
    hypotheses.emplace_back(
        Variant{.count_shift = shift},
        fmt::format("They match Adam with a step count of {}, not {}.{}", updates + 1 + shift, updates + 1,
                    is_resumed ? " This is the first step after the load, so the checkpoint probably loses it." : ""));
  }
  for (const auto& hypothesis : hypotheses) {
    if (all_failing([&](const std::string& name) { return compare(name, hypothesis.first).used <= 1; }))
      return hypothesis.second;
  }
  std::string facts = "No other weight decay, learning rate or step count fits.";
  if (c.resume_from && step_.index + 1 == c.resume_step)
    facts += " These values came out of the checkpoint, so suspect saving and loading too.";
  if (is_resumed) facts += " This is the first step after the load, so suspect the optimizer's restored state.";
  return facts;
}

}  // namespace isograd::judge::model
