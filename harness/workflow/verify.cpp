#include <iostream>

#include "harness/cluster/allocation.hpp"
#include "harness/support/error.hpp"
#include "harness/support/system.hpp"
#include "harness/workflow/verification.hpp"
#include "harness/workflow/workflows.hpp"
#include "reports/formats/terminal.hpp"

namespace isograd {

ExitStatus verify_command(const Script& script, const Request& request) {
  const LaunchRequest& launch = request.devices.launch;
  if (script.is_launch() &&
      (script.is_module || !request.python.empty() || !launch.hosts.empty() || !launch.launcher.empty()))
    refuse("-m, --python, --hosts and --launcher are for -n N SCRIPT; a command chooses those itself");
  if (script.baseline_ranks > script.world_size && !script.is_launch())
    refuse("--baseline-ranks is {}, which is more than -n; use {} at most", script.baseline_ranks, script.world_size);
  CaseResult result = describe_script(script, request);
  // A command finds its own hosts, and its reference runs stay on this one.
  Request asked = request;
  if (script.is_launch() && environment_variable("SLURM_JOB_NODELIST")) asked.devices.launch.hosts = "localhost";
  const Machine machine = find_machine(asked, std::max(script.world_size, 1), /*needs_python=*/!script.is_launch());
  const auto can_serve = [&](const EngineSpec& engine) {
    return engine.needs_python() && !machine.python_problem(engine.packages);
  };
  if (const auto problem = machine.python_problem({pytorch_package()});
      problem && std::ranges::none_of(engines(), can_serve))
    fail("verify needs Python with PyTorch, or with JAX and Optax, but {}", *problem);
  Driver driver(machine, request, {"verify", {}, {}, {}}, 1, "unknown");

  driver.run([&] {
    verify_script(driver, script, result, [&](const std::string& stage) {
      std::cerr << printable(script.command.front()) << ": " << stage << '\n';
    });
    if (!script.is_launch()) review_launch(machine, script.world_size, result.transports, result);
    driver.report().set_backend(result.backend);
    std::cout << '\n' << checks_table(driver.publish(0, result));
    std::cout << findings_text(driver.report().cases(), driver.out());
  });
  return driver.close();
}

}  // namespace isograd
