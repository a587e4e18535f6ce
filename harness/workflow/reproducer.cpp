#include "harness/workflow/reproducer.hpp"

namespace isograd {
namespace {

Json script_case(const Case& c) {
  const Layout& layout = c.layout;
  Json keys = c.config;
  for (const AxisSpec& spec : axis_table()) keys[spec.name] = layout.degree(spec.axis);
  keys.update({{expert_key, layout.ep},
               {"zero", layout.zero},
               {"wraps_blocks", layout.wrap != Wrap::Whole},
               {"sp", layout.sp},
               {"schedule", schedule_name(layout.schedule)},
               {"chunks", layout.chunks},
               {"microbatches", layout.microbatches},
               {"accumulate", layout.accumulate},
               {"recompute", layout.recompute},
               {"is_llama", c.workload.model.is_llama()}});
  return keys;
}

/// What a script must look at. A fault of the machine has none.
Json symptom_of(const FindingCode& code) {
  const auto is_one_of = [&](std::initializer_list<Code> codes) { return contains(codes, code); };
  if (code == Code::Crash) return "exception";
  if (is_one_of({Code::Hang, Code::CollectiveMismatch})) return "standstill";
  if (code == Code::MemoryGrowth) return "memory";
  if (is_one_of({Code::UpdateMismatch, Code::ClipNorm})) return "update";
  const bool is_of_machine = is_one_of({Code::Straggler, Code::SharedDevice, Code::IdleGpus, Code::BaselineInexact});
  return code.severity() == Severity::Fail && !is_of_machine ? Json("gradients") : Json();
}

}  // namespace

void write_reproducer(Driver& driver, const Case& c, const std::vector<std::pair<std::string, Case>>& controls,
                      ShrinkResult& found) {
  const Placement placement = driver.machine.place(driver.request.devices, c);
  Json job = {{"world_size", c.world_size()},
              {"placement", encode(placement)},
              {"finding", found.finding},
              {"tries", found.tries},
              {"symptom", symptom_of(Json(found.finding).get<FindingCode>())},
              {"case", script_case(c)},
              {"controls", Json::array()}};
  for (const auto& [name, control] : controls) job["controls"].push_back({name, script_case(control)});
  Launch ranks = driver.launch({driver.machine.programs.python.command(c.engine->reproducer_module), job,
                                c.world_size(), placement.shares_cores});
  std::optional<Json> said;
  const auto is_done = [&] { return (said = ranks.done(0)).has_value(); };
  if (const std::optional<Finding> trouble = driver.supervise(ranks, {is_done, [] { return 60.0; }, 0.05})) {
    found.script_note = fmt::format("No script could be tried: {} {}", trouble->message, trouble->details);
    return;
  }
  ranks.finish();
  const Json answer = said.value_or(Json());
  found.script = decode<std::optional<std::string>>(answer.at("script"));
  found.script_note = answer.at("note");
}

}  // namespace isograd
