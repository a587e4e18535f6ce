#include "harness/workflow/fleet.hpp"

#include "harness/support/error.hpp"

namespace isograd {
namespace {

/// A pair stays whole or goes whole.
template <class IsOver>
void erase_from(Order& order, IsOver is_over) {
  const size_t width = order.task == Order::Task::Pair ? 2 : 1;
  std::vector<int> left;
  for (size_t place = 0; place < order.ranks.size(); ++place) {
    if (!is_over(order.ranks[place], order.ranks[place ^ (width - 1)])) left.push_back(order.ranks[place]);
  }
  order.ranks = left;
}

}  // namespace

Cluster::Cluster(const Request& request, int world, double patience)
    : needs{request.devices.launch,
            std::max(world, 1),
            false,
            request.output.out.empty() ? "runs" : request.output.out,
            {},
            patience},
      machine(reach(Programs::locate())) {
  Launcher asked = machine.launcher;
  asked.keep_to({});
  asked.follow(needs.launch);
  const bool is_listed = !asked.hosts().empty();
  if (!is_listed && !asked.is_local() && world == 0)
    refuse("--launcher chooses the hosts, so the number of ranks is not known; add --world N");
  std::vector<int> slots;
  auto reached = machine.hosts.begin();
  for (size_t index = 0; index < (is_listed ? asked.hosts().size() : machine.hosts.size()); ++index) {
    const std::string& name = names.emplace_back(is_listed ? asked.hosts()[index].address : reached->name);
    // A host that cannot be asked is taken to be like the first that can.
    const Host& host = unreachable.contains(name) ? machine.hosts.front() : *reached++;
    const int gpus = request.devices.device == "cpu" ? 0 : static_cast<int>(host.libraries.gpus.size());
    const int own = asked.is_local() ? (gpus > 0 ? gpus : host.cores()) : host.slots;
    slots.push_back(is_listed && asked.hosts()[index].slots > 0 ? asked.hosts()[index].slots : own);
  }
  const std::vector<int> counts = world > 0 ? spread_ranks(slots, world) : slots;
  for (int host = 0; host < std::ssize(counts); ++host)
    host_of.insert(host_of.end(), world > 0 ? counts[host] : std::max(counts[host], 1), host);
  fix_slots();
}

Machine Cluster::reach(const Programs& programs) {
  try {
    return survey(programs, needs);
  } catch (const std::runtime_error&) {
    stop_if_interrupted();
    Launcher asked(programs.mpiexec, "");
    asked.follow(needs.launch);
    if (asked.hosts().size() < 2) throw;
    std::cerr << "not all hosts answer, so each is tried apart\n";
    unreachable = find_unreachable(programs, needs);
    for (const auto& [address, why] : unreachable) needs.left_out.push_back(address);
    if (2 * unreachable.size() <= asked.hosts().size()) return survey(programs, needs);
    if (!unreachable.empty()) {
      std::cerr << unreachable.size() << " of " << count_of(std::ssize(asked.hosts()), "host")
                << " cannot be reached, so suspect this host's own link, or the set-up\n";
    }
    throw;
  }
}

bool Cluster::find_lost_hosts() {
  std::map<std::string, Finding> lost = find_unreachable(machine.programs, needs);
  if (lost.empty() || lost.size() == machine.hosts.size()) return false;
  for (const auto& [address, why] : lost) needs.left_out.push_back(address);
  unreachable.merge(lost);
  machine = survey(machine.programs, needs);
  fix_slots();
  return true;
}

/// So that each rank keeps its device, whichever hosts are left.
void Cluster::fix_slots() {
  auto reached = machine.hosts.begin();
  for (int host = 0; host < std::ssize(names); ++host) {
    if (!unreachable.contains(names[host])) reached++->slots = static_cast<int>(std::ranges::count(host_of, host));
  }
}

const Host& Cluster::host(int rank) const {
  const auto is_reached = [&](const std::string& name) { return !unreachable.contains(name); };
  return machine.hosts.at(std::count_if(names.begin(), names.begin() + host_of[rank], is_reached));
}

int Cluster::local_rank(int rank) const {
  return rank - static_cast<int>(std::ranges::lower_bound(host_of, host_of[rank]) - host_of.begin());
}

Fleet::Fleet(Driver& driver, Cluster& cluster, TriageJob job, double timeout)
    : driver_(driver), cluster_(cluster), job_(std::move(job)), timeout_(timeout) {}

void Fleet::start() {
  job_.ranks.clear();
  for (int rank = 0; rank < std::ssize(cluster_.host_of); ++rank) {
    if (cluster_.is_reachable(rank)) job_.ranks.push_back(rank);
  }
  const Placement& placement = job_.job.placement;
  const RankProgram program{{cluster_.machine.programs.worker, triage_option},
                            encode(job_),
                            static_cast<int>(job_.ranks.size()),
                            placement.shares_cores,
                            placement.device == "cpu" && !placement.shares_cores};
  ranks_.emplace(cluster_.machine, program, driver_.scratch());
  orders_ = 0;
  is_connected_ = false;
}

std::map<int, Fleet::Answer> Fleet::give(Order order) {
  std::map<int, Answer> answers;
  const auto is_over = [&](int rank, int peer) {
    return (answers.contains(rank) && answers.contains(peer)) || !cluster_.is_reachable(rank) ||
           !cluster_.is_reachable(peer);
  };
  for (erase_from(order, is_over); !order.ranks.empty(); erase_from(order, is_over)) {
    if (!ranks_) start();
    const bool must_connect = order.task == Order::Task::Pair && !std::exchange(is_connected_, true);
    std::map<int, Answer> connected;
    const std::optional<Finding> trouble =
        must_connect ? send({Order::Task::Connect, job_.ranks}, connected) : send(order, answers);
    if (trouble) explain(*trouble, order, !must_connect, answers);
  }
  return answers;
}

std::optional<Finding> Fleet::send(const Order& order, std::map<int, Answer>& answers) {
  if (!ranks_) fail("there are no ranks to give an order to");
  Launch& ranks = *ranks_;
  const int number = orders_++;
  write_json(order_path(ranks.folder(), number), encode(order));
  std::vector<int> awaited = order.ranks;
  const auto is_done = [&] {
    std::erase_if(awaited, [&](int rank) {
      const std::optional<Json> said = ranks.done(answer_name(number, rank));
      if (said) answers[rank] = {said};
      return said.has_value();
    });
    return awaited.empty();
  };
  return driver_.supervise(ranks, {is_done, [&] { return timeout_; }, 0.02});
}

void Fleet::explain(const Finding& trouble, const Order& order, bool was_given, std::map<int, Answer>& answers) {
  if (!ranks_) return;
  const RankStates states = ranks_->look(true);
  const std::optional<Finding> crash = find_crash(states);
  const bool is_heard = ranks_->started() && std::ranges::none_of(states, &RankState::silent);
  const bool hangs = !crash && !ranks_->ending();
  ranks_.reset();
  std::map<int, Answer> blamed;
  for (size_t place = 0; was_given && is_heard && place < order.ranks.size(); ++place) {
    const int rank = order.ranks[place];
    const int peer = order.task == Order::Task::Pair ? order.ranks[place ^ 1U] : rank;
    if (hangs && !answers.contains(rank))
      blamed[rank] = blamed[peer] = {{}, fmt::format("made no progress for {}", format_seconds(timeout_))};
    if (crash && job_.ranks[crash->ranks.front()] == rank) {
      const std::optional<FlightRecord>& record = states[crash->ranks.front()].record;
      blamed[rank] = blamed[peer] = {{}, describe_ending(record ? record->wait_status : 0), crash->details};
    }
  }
  for (const auto& [rank, answer] : blamed) answers[rank] = answer;
  riddles_ = !blamed.empty() || cluster_.find_lost_hosts() ? 0 : riddles_ + 1;
  if (riddles_ > 1) throw FindingError(trouble);
}

void Fleet::dismiss() {
  if (!ranks_) return;
  write_json(order_path(ranks_->folder(), orders_++), encode(Order{}));
  ranks_->finish();
  ranks_.reset();
}

}  // namespace isograd
