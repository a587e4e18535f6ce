#include "harness/judge/reference/model/choices.hpp"

namespace isograd::judge::model {
namespace {

bool all_below(const at::Tensor& values, int64_t bound) { return (values.ge(0) & values.lt(bound)).all().item<bool>(); }

}  // namespace

at::Tensor read_choice(const trace::SafetensorsFile& file, const std::string& name, at::ScalarType dtype,
                       const Shape& shape) {
  const trace::SafetensorsFile::Entry* entry = file.find(name);
  const auto fits = [](int64_t size, int64_t wanted) { return wanted < 0 || size == wanted; };
  if (entry == nullptr || entry->dtype != dtype || !std::ranges::equal(entry->shape, shape, fits))
    throw trace::Damaged("a rank's choices have no {} of {} with the shape [{}]", name, at::toString(dtype),
                         join(shape));
  return file.read(name);
}

at::Tensor read_tokens(const trace::SafetensorsFile& file, const std::string& name, const Workload& workload) {
  at::Tensor tokens = read_choice(file, name, at::kLong, {-1});
  if (!all_below(tokens, workload.batch * workload.seq_len))
    throw trace::Damaged("a rank's {} are not all in the batch", name);
  return tokens;
}

Choices::Choices(const Subject& subject, int step, const Manifests& manifests, bool timed) {
  const Workload& workload = subject.c.workload;
  if (workload.scaler.is_on()) {
    const auto scaled =
        std::ranges::find_if(manifests, [](const trace::Manifest& own) { return own.scaling.has_value(); });
    const trace::Scaling scaling =
        scaled == manifests.end() ? trace::Scaling{0} : scaled->scaling.value_or(trace::Scaling{});
    if (!std::isnormal(scaling.scale) || scaling.scale < 0) throw trace::Damaged("no rank gives a loss scale");
    anchors.loss_scale = scaling.scale;
    anchors.is_skipped = scaling.skipped;
  }
  if (!workload.model.has_experts() && (workload.precision != Precision::Fp8 || timed)) return;
  for (const trace::Manifest& manifest : manifests) {
    if (const fs::path path = trace::choices_path(subject.folder, timed, step, manifest.rank); fs::exists(path))
      files.emplace(manifest.rank, path);
  }
  if (files.empty()) throw trace::Damaged("no rank has written its choices{}", timed ? " in the timed pass" : "");
  for (const SegmentSpec& segment : subject.model.segments) {
    if (segment.kind == SegmentKind::Experts) read_experts(workload, segment.prefix);
  }
}

void Choices::read_experts(const Workload& workload, const std::string& prefix) {
  const ExpertDims& dims = workload.model.experts;
  const at::Tensor all = anchors.experts[prefix] =
      at::full({workload.batch * workload.seq_len, dims.top_k}, -1, at::kLong);
  const at::Tensor chooser = at::full({all.size(0)}, -1, at::kLong);
  for (const auto& [rank, file] : files) {
    if (file.find("experts/" + prefix) == nullptr) continue;
    const at::Tensor tokens = read_tokens(file, "tokens", workload);
    // The order of a token's experts means nothing.
    const at::Tensor own =
        std::get<0>(read_choice(file, "experts/" + prefix, at::kLong, {tokens.size(0), dims.top_k}).sort(1));
    if (!all_below(own, dims.count) || own.diff(1, 1).eq(0).any().item<bool>())
      throw trace::Damaged("rank {} gives a token of {} an expert twice, or one that the model lacks", rank, prefix);
    const at::Tensor earlier = chooser.index_select(0, tokens);
    const at::Tensor others = earlier.masked_select(earlier.ge(0) & all.index_select(0, tokens).ne(own).any(1));
    if (others.numel() > 0 && !dispute) dispute = {prefix, {others[0].item<int>(), rank}};
    all.index_copy_(0, tokens, own);
    chooser.index_fill_(0, tokens, rank);
  }
}

std::string fingerprint(const reference::Anchors& anchors) {
  std::string text = fmt::format("{} {}", anchors.loss_scale, anchors.is_skipped);
  for (const auto& [prefix, experts] : anchors.experts) text += fmt::format(" {}", trace::digest(experts));
  return text;
}

}  // namespace isograd::judge::model
