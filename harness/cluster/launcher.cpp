#include "harness/cluster/launcher.hpp"

#include <algorithm>
#include <map>

#include "harness/support/error.hpp"
#include "harness/support/files.hpp"
#include "harness/support/system.hpp"

namespace isograd {
namespace {

bool mentions(const Strings& words, const std::string& text) {
  return std::ranges::any_of(words, [&](const std::string& word) { return word.find(text) != std::string::npos; });
}

Strings parse_command(const std::string& given) {
  Strings words = split_words(given).value_or(Strings{});
  if (words.empty())
    refuse("--launcher is {}, which is no command; write --launcher 'srun --mpi=pmix -n {{n}}'", quote(given));
  const auto is_count = [](const std::string& word) {
    const std::string name = split(word, '=').front();
    return name == "-n" || name == "-np" || name == "--np" || name == "--ntasks" ||
           (word.starts_with("-n") && parse_integer(word.substr(2)));
  };
  if (!mentions(words, "{n}") && std::ranges::none_of(words, is_count)) append(words, {"-n", "{n}"});
  return words;
}

/// mpiexec reaches each node through one task of srun, which inherits the job's --gpus-per-task, so all of a node's
/// ranks would get one task's GPUs. A step may not ask for more for each task, so this asks for each node: the GPUs of
/// as many tasks as every node has. Slurm 23.11 and later give such a step all GPUs, and no longer set that variable.
std::map<std::string, std::string> whole_nodes_for_mpiexec() {
  const std::string request = environment_variable("SLURM_GPUS_PER_TASK").value_or("");
  int64_t fewest = 0;
  // Such as "8(x2),4".
  for (const std::string& entry : split(environment_variable("SLURM_TASKS_PER_NODE").value_or(""), ',')) {
    const int64_t tasks = parse_integer(split(entry, '(').front()).value_or(0);
    fewest = fewest == 0 ? tasks : std::min(fewest, tasks);
  }
  if (request.empty() || fewest < 2) return {};
  Strings kinds = split(request, ',');
  for (std::string& kind : kinds) {
    // "2", or with a type "a100:2".
    const size_t count_at = kind.rfind(':') + 1;
    kind = fmt::format("{}{}", kind.substr(0, count_at), parse_integer(kind.substr(count_at)).value_or(1) * fewest);
  }
  return {{"SLURM_GPUS_PER_NODE", environment_variable("SLURM_GPUS_PER_NODE").value_or(join(kinds, ","))},
          {"SLURM_GPU_BIND", "none"}};
}

}  // namespace

void LaunchRequest::add_to(Strings& words) const {
  if (!hosts.empty()) append(words, {"--hosts", hosts});
  if (!launcher.empty()) append(words, {"--launcher", launcher});
}

Launcher::Launcher(std::string mpiexec, const std::string& mpi)
    : mpiexec_(std::move(mpiexec)), is_open_mpi_(mpi.starts_with("Open MPI")) {}

void Launcher::follow(const LaunchRequest& request) {
  if (!request.launcher.empty()) own_ = parse_command(request.launcher);
  if (!request.hosts.empty()) hosts_ = parse_hosts(request.hosts);
  const bool takes_hosts = own_.empty() || mentions(own_, "{hosts}") || mentions(own_, "{nodes}");
  if (!takes_hosts && !hosts_.empty())
    refuse("--hosts is given, but --launcher has no place for them; put {{hosts}} or {{nodes}} in its command");
  const std::string allocation = environment_variable("SLURM_JOB_NODELIST").value_or("");
  is_allocation_ = takes_hosts && hosts_.empty() && !allocation.empty();
  if (is_allocation_) hosts_ = parse_hosts(allocation);
  if (own_.empty() && !allocation.empty()) variables_ = whole_nodes_for_mpiexec();
  if (takes_hosts && !own_.empty() && hosts_.empty())
    refuse("--launcher has {{hosts}} or {{nodes}}, but no hosts are known; add --hosts");
}

void Launcher::route_between(const std::vector<Addresses>& hosts) {
  if (is_open_mpi_) variables_.merge(avoid_interfaces(dead_end_interfaces(hosts), mpiexec_));
}

Strings Launcher::command(int world_size, const std::vector<int>& counts) const {
  Strings used;
  Strings names;
  for (size_t host = 0; host < hosts_.size(); ++host) {
    if (counts.at(host) > 0)
      used.push_back(fmt::format("{}:{}", names.emplace_back(hosts_[host].address), counts[host]));
  }
  if (own_.empty()) {
    Strings words = {mpiexec_, "-n", fmt::to_string(world_size)};
    if (is_open_mpi_) append(words, {"--oversubscribe", "--bind-to", "none"});
    if (is_open_mpi_ && !used.empty()) append(words, {"--map-by", "slot", "--host", join(used, ",")});
    if (!is_open_mpi_ && !used.empty()) append(words, {"-hosts", join(used, ",")});
    return words;
  }
  const std::map<std::string, std::string> values = {
      {"{n}", fmt::to_string(world_size)}, {"{hosts}", join(used, ",")}, {"{nodes}", join(names, ",")}};
  Strings words = own_;
  for (std::string& word : words) {
    for (const auto& [name, value] : values) {
      for (size_t at = word.find(name); at != std::string::npos; at = word.find(name, at + value.size()))
        word.replace(at, name.size(), value);
    }
  }
  return words;
}

std::string Launcher::describe() const {
  // Its arguments could hold a credential, and reports get published.
  const std::string program = fs::path(own_.empty() ? mpiexec_ : own_.front()).filename();
  return is_allocation_ ? program + " in a Slurm allocation" : program;
}

}  // namespace isograd
