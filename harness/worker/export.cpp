#include "harness/worker/export.hpp"

#include <iostream>
#include <ranges>

#include "harness/plan/rank_plan.hpp"
#include "harness/spec/case.hpp"
#include "harness/support/error.hpp"
#include "harness/support/system.hpp"
#include "harness/trace/manifest.hpp"
#include "harness/trace/safetensors.hpp"
#include "reference/data.hpp"
#include "reference/random.hpp"
#include "reference/weights.hpp"

namespace isograd {
namespace {

Json describe_model(const Case& c, const Architecture& model) {
  const Workload& workload = c.workload;
  const ModelDims& dims = model.dims;
  Json parameters = Json::array();
  for (const ParameterSpec& spec : model.parameters) {
    parameters.push_back({{"name", spec.name},
                          {"shape", spec.shape},
                          {"split_dim", spec.split_dim},
                          {"trains", workload.trains(spec)},
                          {"decays", spec.decays()},
                          {"orthogonalised", workload.optimizer.orthogonalises(spec)},
                          {"sketched", c.sketches(spec)}});
  }
  constexpr std::array families = {"llama", "gpt2", "mlp"};
  return {{"family", families.at(static_cast<size_t>(dims.family))},
          {"layers", dims.layers},
          {"hidden", dims.hidden},
          {"heads", dims.heads},
          {"kv_heads", dims.kv_heads},
          {"ffn", dims.ffn},
          {"vocab", dims.vocab},
          {"positions", dims.positions},
          {"tied", dims.tied},
          {"norm_epsilon", dims.norm_epsilon},
          {"rope_theta", dims.rope.theta},
          {"head_dim", dims.head_dim()},
          {"rope_frequencies",
           dims.is_llama() ? dims.rope.frequencies(dims.head_dim(), workload.seq_len) : std::vector<double>{}},
          {"rope_gain", dims.rope.gain},
          {"head_norms", dims.head_norms},
          {"experts", !dims.has_experts() ? Json()
                                          : Json{{"count", dims.experts.count},
                                                 {"top_k", dims.experts.top_k},
                                                 {"normalised", dims.experts.normalised},
                                                 {"balance", dims.experts.balance}}},
          {"parameters", parameters}};
}

Json describe_optimizer(const OptimizerSettings& settings, int steps) {
  std::vector<double> rates(steps);
  for (int step = 0; step < steps; ++step) rates[step] = settings.lr_at(step);
  constexpr std::array kinds = {"adamw", "sgd", "muon"};
  return {{"kind", kinds.at(static_cast<size_t>(settings.kind))},
          {"betas", {OptimizerSettings::beta1, OptimizerSettings::beta2}},
          {"epsilon", OptimizerSettings::epsilon},
          {"momentum", settings.kind == OptimizerKind::Muon ? OptimizerSettings::muon_momentum : settings.momentum},
          {"weight_decay", settings.weight_decay},
          {"clip_norm", settings.clip_norm},
          {"lr", rates}};
}

/// In an order that one thread could run.
Json describe_tasks(const Schedule& schedule) {
  std::vector<TimedTask> all;
  for (const auto& stage : simulate(schedule, uniform_cost(schedule), Links::Overlapped).stages) append(all, stage);
  std::ranges::stable_sort(all, {}, &TimedTask::start);
  constexpr std::array phases = {"forward", "backward", "weights"};
  Json tasks = Json::array();
  for (const auto& [task, start, end] : all) {
    tasks.push_back({{"phase", phases.at(static_cast<size_t>(task.phase))},
                     {"chunk", task.chunk},
                     {"microbatch", task.microbatch},
                     {"start", start},
                     {"end", end}});
  }
  return tasks;
}

Json describe_layout(const Workload& workload, const Architecture& model, const Layout& layout) {
  const Mesh mesh(layout);
  const auto prefixes = [&](const auto& segments) {
    Strings names;
    for (const int64_t segment : segments) names.push_back(model.segments[segment].prefix);
    return names;
  };
  const Schedule schedule = make_schedule(layout);
  Json chunks = Json::array();
  for (const Range& segments : chunk_segments(workload, layout))
    chunks.push_back(prefixes(std::views::iota(segments.begin, segments.end)));
  Json units = Json::array();
  for (int stage = 0; stage < layout.pp; ++stage) {
    for (const Unit& unit : plan_rank(workload, layout, schedule, mesh.moved(0, Axis::Pp, stage)).units)
      units.push_back(prefixes(unit.segments));
  }
  Json rows = Json::array();
  for (int replica = 0; replica < layout.dp(); ++replica) {
    Json& passes = rows.emplace_back(Json::array());
    for (int pass = 0; pass < layout.passes(); ++pass)
      passes.push_back(encode(Range{0, workload.batch}.part(replica, layout.dp()).part(pass, layout.passes())));
  }
  Json positions = Json::array();
  for (int index = 0; index < layout.cp; ++index)
    positions.push_back(encode(layout.positions(index, workload.seq_len)));
  Json expert_groups = Json::array();
  for (int rank = 0; rank < layout.world_size() && layout.ep > 1; ++rank) {
    if (const Group group = mesh.expert_group(rank); group.ranks.front() == rank) expert_groups.push_back(group.ranks);
  }
  Json described;
  for (const AxisSpec& spec : axis_table()) {
    described[spec.name] = layout.degree(spec.axis);
    described["axes"].push_back(spec.name);
  }
  described.update({{"zero", layout.zero},
                    {expert_key, layout.ep},
                    {"expert_groups", expert_groups},
                    {"attention", layout.ring ? "ring" : "all-to-all"},
                    {"positions", positions},
                    {"sp", layout.sp},
                    {"recompute", layout.recompute},
                    {"schedule", schedule_name(layout.schedule)},
                    {"microbatches", layout.microbatches},
                    {"ranks", mesh.grid(0, mesh.axes())},
                    {"chunks", chunks},
                    {"tasks", describe_tasks(schedule)},
                    {"units", units},
                    {"rows", rows}});
  return described;
}

void export_batch(const Workload& workload, const Architecture& model, int step, const fs::path& path) {
  const reference::Batch batch = reference::Dataset(workload).rows(step, {0, workload.batch});
  trace::NamedTensors tensors = {{"inputs", batch.inputs}, {"targets", batch.targets}};
  if (workload.packing) append(tensors, {{"positions", batch.positions}, {"starts", batch.starts}});
  Shape open;
  for (int layer = 0; layer < model.dims.layers; ++layer) open.push_back(model.dims.open_experts(layer, step));
  if (model.dims.has_experts()) tensors.emplace_back("open_experts", at::tensor(open));
  const auto add_mask = [&](const std::string& site, int64_t width) {
    const reference::MaskBlock whole{site, step, {0, workload.batch * workload.seq_len}, {0, width}, width};
    tensors.emplace_back("keep/" + site, reference::dropout_mask(workload.seed, workload.dropout, whole)
                                             .view({workload.batch, workload.seq_len, width}));
  };
  for (const SegmentSpec& segment : model.segments) {
    if (workload.dropout == 0 || segment.kind == SegmentKind::Head) continue;
    if (segment.kind == SegmentKind::Embedding) {
      add_mask(segment.prefix, model.dims.hidden);
      continue;
    }
    if (segment.kind != SegmentKind::Experts) {
      const auto out = std::ranges::find(model.parameters, segment.prefix + ".out.weight", &ParameterSpec::name);
      add_mask(segment.prefix + ".hidden", out->shape[1]);
    }
    add_mask(segment.prefix + ".residual", model.dims.hidden);
  }
  trace::write_safetensors(path, tensors);
}

void export_weights(const Workload& workload, const Architecture& model, const fs::path& folder) {
  const auto bytes = static_cast<double>(model.parameter_count() * sizeof(float));
  if (const auto free = static_cast<double>(fs::space(folder).available); bytes > free)
    fail("the weights take {}, but only {} are free; choose another --out", format_bytes(bytes), format_bytes(free));
  trace::NamedTensors blanks;
  for (const ParameterSpec& spec : model.parameters)
    blanks.emplace_back(spec.name, at::empty(spec.shape, at::dtype(at::kFloat).device(at::kMeta)));
  double written = 0;
  Throttle progress(5);
  trace::write_safetensors(folder / "weights.safetensors", blanks, [&](size_t index) {
    if (progress.is_due()) std::cerr << "weights: " << format_bytes(written) << " of " << format_bytes(bytes) << '\n';
    const ParameterSpec& spec = model.parameters[index];
    written += static_cast<double>(blanks[index].second.nbytes());
    return reference::initial_values(workload, spec, Box::whole(spec.shape), {0, elements(spec.shape)});
  });
}

void export_inputs(const Case& c, const Architecture& model, const fs::path& folder) {
  const int timed = c.timed_steps > 0 ? c.warmup_steps + c.timed_steps : 0;
  // Only the first losses of a timed pass are judged, so a long one may go round these again.
  constexpr int most_timed_batches = 8;
  const int batches = std::max(c.steps, std::min(timed, most_timed_batches));
  for (int step = 0; step < batches; ++step)
    export_batch(c.workload, model, step, folder / fmt::format("batch-{}.safetensors", step));
  write_json(folder / "inputs.json",
             {{"case", subject_config(c)},
              {"batches", batches},
              {"trace_version", c.trace_version()},
              {"model", describe_model(c, model)},
              {"optimizer", describe_optimizer(c.workload.optimizer, std::max(c.steps, timed))},
              {"layout", describe_layout(c.workload, model, c.layout)},
              {"resume_from", c.resume_from ? describe_layout(c.workload, model, *c.resume_from) : Json()}});
}

/// "done" or "disk-full".
const char* export_case(const Case& c, const Architecture& model, const Json& request) {
  const fs::path folder = request.at("trace").get<std::string>();
  try {
    fs::create_directories(folder);
    if (request.value("weights", true)) export_weights(c.workload, model, folder);
    export_inputs(c, model, folder);
    return "done";
  } catch (const std::system_error& error) {
    if (!is_disk_full(error)) throw;
    return "disk-full";
  }
}

at::Tensor requested_block(const Workload& workload, const Architecture& model, const Json& request) {
  const auto name = request.at("parameter").get<std::string>();
  const auto spec = std::ranges::find(model.parameters, name, &ParameterSpec::name);
  if (spec == model.parameters.end()) fail("the model has no parameter {}", quote(name));
  const Box box{request.at("offset").get<Shape>(), request.at("extent").get<Shape>()};
  bool fits = box.offset.size() == spec->shape.size() && box.extent.size() == spec->shape.size();
  for (size_t dim = 0; fits && dim < spec->shape.size(); ++dim)
    fits = box.offset[dim] >= 0 && box.extent[dim] > 0 && box.extent[dim] <= spec->shape[dim] - box.offset[dim];
  if (!fits) fail("{} has no block of [{}] at [{}]", name, join(box.extent), join(box.offset));
  return reference::initial_values(workload, *spec, box, {0, elements(box.extent)}).contiguous();
}

}  // namespace

void serve_exports(std::istream& requests, std::ostream& answers) {
  Json config;
  std::optional<std::pair<Case, Architecture>> current;
  for (std::string line; std::getline(requests, line);) {
    const Json request = Json::parse(line);
    if (!current || request.at("config") != config) {
      config = request.at("config");
      const Case resolved = resolve_case(config);
      current.emplace(resolved, Architecture(resolved.workload.model));
    }
    const auto& [c, model] = *current;
    if (request.contains("parameter")) {
      const at::Tensor values = requested_block(c.workload, model, request);
      answers << "done\n";
      answers.write(static_cast<const char*>(values.data_ptr()), static_cast<std::streamsize>(values.nbytes()));
    } else {
      answers << export_case(c, model, request) << '\n';
    }
    answers.flush();
  }
}

}  // namespace isograd
