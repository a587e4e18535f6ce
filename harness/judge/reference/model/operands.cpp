#include "harness/judge/reference/model/operands.hpp"

#include "harness/judge/reference/model/step.hpp"
#include "reference/fp8.hpp"

namespace isograd::judge::model {
namespace {

/// For each of a type's 256 codes, its value and half the step to the next one.
std::pair<at::Tensor, at::Tensor> table_of(at::ScalarType fp8) {
  const bool is_forward = fp8 == reference::fp8_forward;
  const at::Tensor values = at::arange(256, at::kLong).to(at::kByte).view(fp8).to(at::kFloat);
  const at::Tensor binades = values.abs().clamp_min(is_forward ? 0x1p-6 : 0x1p-14).log2().floor().exp2();
  return {values, binades / (is_forward ? 16 : 8)};
}

bool same_bytes(const at::Tensor& a, const at::Tensor& b) { return a.view(at::kByte).equal(b.view(at::kByte)); }

/// The part of a weight that a rank's `values` stand for.
at::Tensor block_of(at::Tensor whole, const at::Tensor& offset, const at::Tensor& values, const std::string& name) {
  for (const int dim : {0, 1}) {
    const auto first = offset[dim].item<int64_t>();
    if (first < 0 || first > whole.size(dim) - values.size(dim))
      throw trace::Damaged("a rank's {} in fp8 lies outside its tensor", name);
    whole = whole.narrow(dim, first, values.size(dim));
  }
  return whole.contiguous();
}

/// The weight with a scale for each piece of the trace.
at::Tensor quantised_by_pieces(const Step& step, const ParameterSpec& spec, const at::Tensor& weight) {
  const at::Tensor bytes = at::zeros({weight.numel()}, at::kByte);
  for (const trace::Part& part : step.pieces.entries().at(parameter_key(spec.name)).parts) {
    const at::Tensor places = places_of(part, spec.shape);
    bytes.index_copy_(0, places,
                      reference::quantise(weight.take(places), reference::fp8_forward).values.view(at::kByte));
  }
  return bytes.view(spec.shape);
}

}  // namespace

Operands::Site Operands::load(const std::string& site, int64_t width) {
  if (kept_.contains(site)) return kept_.at(site);
  static const std::map tables = {std::pair{reference::fp8_forward, table_of(reference::fp8_forward)},
                                  {reference::fp8_backward, table_of(reference::fp8_backward)}};
  const at::ScalarType fp8 = site.starts_with(reference::input_site) ? reference::fp8_forward : reference::fp8_backward;
  std::vector<const trace::SafetensorsFile*> files;
  std::vector<at::Tensor> tokens;
  for (const auto& [rank, file] : choices_.files) {
    if (file.find("values/" + site) != nullptr)
      tokens.push_back(read_tokens(*files.emplace_back(&file), "tokens/" + site, workload_));
  }
  tokens.push_back(at::full({1}, workload_.batch * workload_.seq_len, at::kLong));
  const at::Tensor all = std::get<0>(at::_unique(at::cat(tokens)));
  const Site whole{all, at::full({all.size(0), width}, NAN, at::kFloat), at::zeros({all.size(0), width}, at::kFloat)};
  double least_scale = INFINITY;
  double largest = 0;
  for (size_t i = 0; i < files.size(); ++i) {
    const at::Tensor codes =
        read_choice(*files[i], "values/" + site, fp8, {tokens[i].size(0), -1}).view(at::kByte).to(at::kLong);
    const at::Tensor scales = read_choice(*files[i], "scales/" + site, at::kFloat, {tokens[i].size(0)}).unsqueeze(1);
    const auto first = read_choice(*files[i], "offset/" + site, at::kLong, {2})[1].item<int64_t>();
    if (first < 0 || first > width - codes.size(1)) throw trace::Damaged("a rank's {} lies outside its tensor", site);
    if (codes.numel() == 0) continue;
    const at::Tensor rows = at::searchsorted(all, tokens[i]);
    const at::Tensor values = tables.at(fp8).first.take(codes).div_(scales);
    whole.values.narrow(1, first, codes.size(1)).index_copy_(0, rows, values);
    whole.slack.narrow(1, first, codes.size(1)).index_copy_(0, rows, tables.at(fp8).second.take(codes).div_(scales));
    least_scale = std::min(least_scale, scales.min().item<double>());
    largest = std::max(largest, values.abs().max().item<double>());
  }
  // A smaller scale would widen the slack of the small values.
  if (least_scale < 0.99 * reference::scale_for(at::scalar_tensor(largest), fp8).item<double>())
    underscaled_.insert(site);
  kept_values_ += whole.values.numel();
  if (kept_values_ < 1 << 23) kept_[site] = whole;
  return whole;
}

reference::Quantiser Operands::quantiser(Notes* notes) {
  return [this, notes](const std::string& name, const at::Tensor& tokens, const at::Tensor& x) {
    const Site site = load(name, x.size(1));
    at::Tensor rows = at::searchsorted(site.tokens, tokens);
    rows.masked_fill_(site.tokens.take(rows).ne(tokens), site.tokens.size(0) - 1);
    const at::Tensor theirs = site.values.index_select(0, rows).to(x.options());
    if (notes != nullptr) {
      if (!notes->sites.contains(name)) notes->order.push_back(name);
      const at::Tensor excess =
          (theirs - x).abs_().sub_(site.slack.index_select(0, rows).to(x.options())).clamp_min_(0);
      const at::Tensor sample = x.flatten()
                                    .slice(0, 0, x.numel(), (x.numel() >> 12) | 1)
                                    .cpu()
                                    .to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
      notes->sites[name][tokens[0].item<int64_t>()] = {inner_product(excess, excess), inner_product(x, x), sample,
                                                       x.numel()};
    }
    return at::where(theirs.isfinite(), theirs, x);
  };
}

Operands::Worst Operands::compare(const Notes& oracle, const Notes& baseline) const {
  struct Sums {
    double excess = 0, squares = 0, error = 0;
    int64_t size = 0;
  };
  std::map<std::string, Sums> sites;
  // For activations, and for gradients.
  struct Largest {
    double rms_error = 0, norm = 0;
  };
  std::array<Largest, 2> largest{};
  const auto of_kind = [&](const std::string& site) -> Largest& {
    return largest.at(size_t{site.starts_with(reference::gradient_site)});
  };
  for (const auto& [site, chunks] : oracle.sites) {
    Sums& sums = sites[site];
    for (const auto& [first, note] : chunks) {
      const at::Tensor error = baseline.sites.at(site).at(first).sample - note.sample;
      sums = {sums.excess + note.excess, sums.squares + note.squares,
              sums.error + error.square().mean().item<double>() * static_cast<double>(note.size),
              sums.size + note.size};
    }
    raise_to(of_kind(site).rms_error, std::sqrt(sums.error / static_cast<double>(sums.size)));
    raise_to(of_kind(site).norm, std::sqrt(sums.squares));
  }
  Worst worst;
  for (const std::string& site : oracle.order) {
    const auto [excess, squares, error, size] = sites.at(site);
    if (std::isnan(excess)) return {INFINITY, site, "is missing from the trace for some tokens, or is not finite"};
    if (underscaled_.contains(site)) return {INFINITY, site, "has a smaller scale than its largest value allows"};
    // As for a gradient, a few values are too small a sample of rounding, and terms can cancel exactly by luck.
    const bool is_poor_sample = size < 16 || std::sqrt(squares) <= zero_share * of_kind(site).norm;
    const double yardstick =
        std::max(std::sqrt(error), is_poor_sample ? of_kind(site).rms_error * std::sqrt(static_cast<double>(size)) : 0);
    const double used = share(std::sqrt(excess), operand_tolerance(yardstick, std::sqrt(squares)));
    if (used > worst.used)
      worst = {used, site,
               fmt::format("is off by {} of its norm, beyond its rounding to fp8",
                           significant(std::sqrt(excess / squares), 2))};
    if (used > 1) break;
  }
  return worst;
}

Finding explain_operand(const Operands::Worst& wrong, int step) {
  const std::string projection = split(wrong.site, '/').back();
  return finding_of(
      {Code::Fp8Mismatch, step, {}, {projection + ".weight"}},
      "at step {}, the {} of {} {}. It is the first operand that is, so the fault is there or just before it.", step,
      wrong.site.starts_with(reference::input_site) ? "input" : "gradient of the output", projection, wrong.what);
}

bool check_fp8_weights(const Step& step, Ledger& ledger) {
  std::set<int> ranks;
  Names wrong;
  bool is_by_pieces = true;
  for (const ParameterSpec& spec : step.subject.model.parameters) {
    if (!step.subject.c.workload.quantises(spec)) continue;
    const at::Tensor weight = step.parameters(spec, {0, elements(spec.shape)}).view(spec.shape);
    const at::Tensor right = reference::scale_for(weight.abs().max(), reference::fp8_forward);
    bool is_given = spec.expert >= 0;
    for (const auto& [rank, file] : step.choices.files) {
      if (file.find("values/weight/" + spec.name) == nullptr) continue;
      is_given = true;
      const at::Tensor values = read_choice(file, "values/weight/" + spec.name, reference::fp8_forward, {-1, -1});
      const at::Tensor scale = read_choice(file, "scales/weight/" + spec.name, at::kFloat, {1});
      const at::Tensor offset = read_choice(file, "offset/weight/" + spec.name, at::kLong, {2});
      const auto block = [&](const at::Tensor& whole) { return block_of(whole, offset, values, spec.name); };
      const bool has_scale = (scale / right - 1).abs().item<double>() <= 4 * fp32_eps;
      if (has_scale && same_bytes(values, reference::quantise(block(weight), reference::fp8_forward, scale).values))
        continue;
      ranks.insert(rank);
      if (!contains(wrong, spec.name)) wrong.push_back(spec.name);
      is_by_pieces = is_by_pieces && same_bytes(values, block(quantised_by_pieces(step, spec, weight)));
    }
    if (!is_given) throw trace::Damaged("no rank's choices have {} in fp8", spec.name);
  }
  if (wrong.empty()) return ledger.score("fp8", 0);
  return ledger.reject(
      "fp8", finding_of({Code::Fp8Mismatch, step.index, listed(ranks), wrong},
                        "at step {}, {} by other fp8 values of {} ({}) than its master weights give. {}", step.index,
                        numbered("rank", listed(ranks)) + (ranks.size() == 1 ? " multiplies" : " multiply"),
                        count_of(std::ssize(wrong), "weight"), some_of(wrong),
                        is_by_pieces ? "Each shard was scaled by its own largest magnitude, and one scale is applied "
                                       "to all. Reduce that amax over the shards."
                                     : "Suspect a stale copy, or a scale from an earlier step."));
}

}  // namespace isograd::judge::model
