#include <iostream>

#include "harness/cli/forecast.hpp"
#include "harness/judge/budget.hpp"
#include "harness/plan/cost.hpp"
#include "harness/plan/drawings.hpp"
#include "harness/support/error.hpp"
#include "harness/support/table.hpp"

namespace isograd {
namespace {

struct Prediction {
  std::vector<int> ranks;
  int stage;
  int64_t tokens;
  PredictedMemory memory;
  PredictedTraffic traffic;
};

struct CasePlan {
  explicit CasePlan(const Case& c)
      : c(c),
        model(c.workload.model),
        schedule(make_schedule(c.layout)),
        bubble(predict_bubble(c.workload, c.layout, schedule)) {
    if (!simulate(schedule, uniform_cost(schedule), Links::Blocking).stuck.empty())
      fail("the schedule of {} would deadlock", c.id);
    for (RankClass& alike : plan_classes(c.workload, c.layout, schedule)) {
      const RankPlan& plan = alike.plan;
      predictions.push_back({std::move(alike.ranks), plan.stage, plan.step_tokens(), predict_memory(c.workload, plan),
                             predict_traffic(c.workload, plan)});
    }
  }

  /// For each axis, and for the experts, every group of several ranks, by its first rank.
  std::vector<std::pair<std::string, std::vector<std::vector<int>>>> groups() const {
    std::vector<std::pair<std::string, std::vector<std::vector<int>>>> named;
    const auto add = [&](const std::string& name, int size, const auto& group_of) {
      auto& all = named.emplace_back(name, std::vector<std::vector<int>>{}).second;
      std::vector<bool> is_listed(c.layout.world_size(), size == 1);
      for (int rank = 0; rank < c.layout.world_size(); ++rank) {
        if (is_listed[rank]) continue;
        for (const int member : all.emplace_back(group_of(rank).ranks)) is_listed[member] = true;
      }
    };
    for (const AxisSpec& spec : axis_table())
      add(spec.name, mesh.size(spec.axis), [&](int rank) { return mesh.group(rank, {spec.axis}); });
    add(expert_key, c.layout.ep, [&](int rank) { return mesh.expert_group(rank); });
    return named;
  }

  const Case& c;
  Mesh mesh{c.layout};
  Architecture model;
  Schedule schedule;
  double bubble;
  std::vector<Prediction> predictions;
};

std::string bytes(int64_t count) { return format_bytes(static_cast<double>(count)); }

std::string groups_text(const CasePlan& plan) {
  Table table({"", ""});
  for (const auto& [name, groups] : plan.groups()) {
    if (groups.empty()) continue;
    const size_t shown = groups.size() > 8 ? 3 : groups.size();
    Strings lists(shown);
    std::transform(groups.begin(), groups.begin() + std::ssize(lists), lists.begin(), rank_list);
    table.add({name, join(lists, " ") + (shown < groups.size()
                                             ? fmt::format(" ... {} groups of {}", groups.size(), groups.front().size())
                                             : "")});
  }
  return table.render("  ");
}

std::string schedule_text(const CasePlan& plan) {
  const Layout& layout = plan.c.layout;
  return wrap(fmt::format(
             "Schedule: {}, {}{}{}, layers cut {}. It is free of deadlock, and the predicted bubble is {}%.",
             schedule_name(layout.schedule), layout.microbatches,
             layout.microbatches == 1 ? " micro-batch" : " micro-batches",
             layout.accumulate > 1 ? fmt::format(", {} times a step", layout.accumulate) : "",
             draw_cut(plan.c.workload, layout), fixed(100 * plan.bubble, 1))) +
         draw_schedule(plan.schedule) +
         fmt::format("  F forward, B backward, {}. idle; then the micro-batch{}\n",
                     plan.schedule.splits_backward ? "W weight gradients, " : "",
                     layout.chunks > 1 ? " and the stage's chunk" : "");
}

std::string predictions_text(const CasePlan& plan) {
  Table memory({"ranks", ">stage", ">tokens", ">parameters", ">gradients", ">optimizer", ">peak, about", ">sent"});
  std::map<std::string, std::vector<int64_t>> payloads;
  for (const Prediction& row : plan.predictions) {
    memory.add({rank_list(row.ranks), fmt::to_string(row.stage), fmt::to_string(row.tokens),
                bytes(row.memory.parameters), bytes(row.memory.gradients), bytes(row.memory.optimizer),
                bytes(row.memory.peak()), format_bytes(row.traffic.bytes_sent)});
    for (const auto& [name, count] : row.traffic.payloads) payloads[name].push_back(count);
  }
  Table traffic({"", ""});
  for (const auto& [name, counts] : payloads) {
    const std::string least = bytes(std::ranges::min(counts));
    const std::string most = bytes(std::ranges::max(counts));
    traffic.add({name, least == most ? most : fmt::format("{} to {}", least, most)});
  }
  return "Predicted for each rank and step\n" + memory.render("  ") +
         (payloads.empty() ? "" : "\nPayloads of a rank in a step\n" + traffic.render("  "));
}

/// `plan` knows no machine, so it shows a CPU host and the usual GPU, each with all the host memory that it wants.
constexpr int64_t usual_gpu_bytes = 80'000'000'000;
JudgePlan judge_on(const Case& c, int64_t gpu_bytes) { return plan_judge(c, {INT64_MAX, gpu_bytes}); }

std::string judge_text(const Case& c) {
  Table table({"ranks on", ">GPU memory", ">host memory", ">disk", ">rows at once", ">queries", ">vocabulary"});
  for (const int64_t gpu : {int64_t{0}, usual_gpu_bytes}) {
    const JudgePlan plan = judge_on(c, gpu);
    table.add(
        {gpu == 0 ? "CPUs" : fmt::format("GPUs of {}", bytes(gpu)),
         gpu == 0 ? "-" : fmt::format("{}{}", bytes(plan.device_bytes), plan.device_bytes > gpu ? ", too much" : ""),
         bytes(plan.host_bytes), bytes(plan.disk_bytes), fmt::to_string(plan.chunks.rows),
         fmt::to_string(plan.chunks.queries), fmt::to_string(plan.chunks.vocabulary)});
  }
  return fmt::format("\nThe judge's peak, about, beside a trace of {}{}\n{}", bytes(trace_bytes(c)),
                     c.sketch ? " with sketches" : "", table.render("  "));
}

Json judge_json(const JudgePlan& plan) {
  return {{"gpu_bytes", plan.device_bytes}, {"host_bytes", plan.host_bytes},  {"disk_bytes", plan.disk_bytes},
          {"rows", plan.chunks.rows},       {"queries", plan.chunks.queries}, {"vocabulary", plan.chunks.vocabulary}};
}

std::string plan_text(const CasePlan& plan) {
  const Case& c = plan.c;
  std::string text =
      fmt::format("{}\n{} ({} parameters{}) under {} on {}, with batches of {} x {} tokens\n", printable(c.id),
                  c.workload.model.name, format_count(static_cast<double>(plan.model.parameter_count())),
                  c.workload.model.is_preset || c.workload.checkpoint ? "" : ", seeded", c.layout.text(),
                  count_of(c.layout.world_size(), "rank"), c.workload.batch, c.workload.seq_len);
  if (c.resume_from)
    text +=
        fmt::format("It resumes at step {} from a checkpoint saved under {}.\n", c.resume_step, c.resume_from->text());
  if (c.layout.world_size() > 1) {
    text += fmt::format("\n{}\nGroups\n{}", draw_rank_grid(c.layout), groups_text(plan));
  }
  if (c.layout.pp > 1) text += "\n" + schedule_text(plan);
  if (c.layout.ep > 1) text += "\nThe experts' memory and traffic are those of even routing.\n";
  if (needs_survey(c.workload, c.layout))
    text += '\n' + wrap(
                       "The balancing loss needs the whole batch's routing before the first backward pass, so each "
                       "step starts with a further forward pass. balance=0 saves it.");
  return text + "\n" + predictions_text(plan) + judge_text(c);
}

Json plan_json(const CasePlan& plan) {
  Json groups = Json::object();
  for (const auto& [name, all] : plan.groups()) groups[name] = all;
  Json predictions = Json::array();
  for (const Prediction& row : plan.predictions) {
    predictions.push_back({{"ranks", row.ranks},
                           {"stage", row.stage},
                           {"tokens", row.tokens},
                           {"parameter_bytes", row.memory.parameters},
                           {"gradient_bytes", row.memory.gradients},
                           {"optimizer_bytes", row.memory.optimizer},
                           {"peak_memory_bytes", row.memory.peak()},
                           {"bytes_sent", row.traffic.bytes_sent},
                           {"payloads", row.traffic.payloads}});
  }
  const Case& c = plan.c;
  return {{"id", c.id},
          {"world_size", c.world_size()},
          {"config", c.config},
          {"parameters", plan.model.parameter_count()},
          {"flops_per_token", plan.model.flops_per_token(c.workload.seq_len)},
          {"microbatches", c.layout.microbatches},
          {"bubble", plan.bubble},
          {"groups", groups},
          {"predictions", predictions},
          {"trace_bytes", trace_bytes(c)},
          {"judge", {{"cpu", judge_json(judge_on(c, 0))}, {"gpu", judge_json(judge_on(c, usual_gpu_bytes))}}}};
}

}  // namespace

ExitStatus plan_command(const Suite& suite, const PlanArguments& arguments) {
  const bool json = arguments.json;
  const std::vector<Forecast> forecasts = forecasts_of(suite, arguments);
  const char* separator = json ? "{\"cases\": [\n" : "";
  for (size_t index = 0; index < suite.cases.size(); ++index) {
    const CasePlan plan(suite.cases[index]);
    std::cout << std::exchange(separator, json ? ",\n" : "\n\n");
    if (json) {
      Json described = plan_json(plan);
      if (!forecasts.empty()) described["predicted_step"] = forecasts[index].json();
      std::cout << dump(described);
    } else {
      std::cout << plan_text(plan) << (forecasts.empty() ? "" : forecasts[index].text());
    }
  }
  if (json) std::cout << "\n]}\n";
  return ExitStatus::AsExpected;
}

}  // namespace isograd
