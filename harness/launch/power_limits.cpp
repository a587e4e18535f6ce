#include "harness/launch/power_limits.hpp"

#include <unistd.h>

#include <cmath>
#include <csignal>
#include <iostream>

#include "harness/support/error.hpp"
#include "harness/support/system.hpp"
#include "harness/telemetry/nvml.hpp"

namespace isograd {
namespace {

class Holder {
 public:
  explicit Holder(const Strings& uuids) {
    for (const std::string& uuid : uuids) gpus_.emplace_back(&nvml_.find(uuid), nvml_.power_limit(nvml_.find(uuid)));
  }

  /// Also shows that the limits may be set, by setting each to what it is.
  Json range() const {
    std::pair<unsigned, unsigned> common{0, UINT32_MAX};
    for (const auto& [gpu, original] : gpus_) {
      const auto [least, most] = nvml_.power_limit_range(*gpu);
      common = {std::max(common.first, least), std::min(common.second, most)};
      nvml_.set_power_limit(*gpu, original);
    }
    return {{"least", common.first / 1e3}, {"most", common.second / 1e3}};
  }

  void set(double watts) const {
    for (const auto& [gpu, original] : gpus_)
      nvml_.set_power_limit(*gpu, static_cast<unsigned>(std::lround(watts * 1e3)));
  }

  /// One GPU that refuses must not keep the others from being put back.
  bool restore() const {
    bool all = true;
    for (const auto& [gpu, original] : gpus_) {
      try {
        if (nvml_.power_limit(*gpu) != original) nvml_.set_power_limit(*gpu, original);
      } catch (const std::runtime_error& error) {
        all = false;
        std::cerr << "isograd: a power limit was not put back (" << error.what() << "); run: nvidia-smi -i "
                  << gpu->uuid << " -pl " << original / 1e3 << '\n';
      }
    }
    return all;
  }

 private:
  Nvml nvml_;
  std::vector<std::pair<const Nvml::Device*, unsigned>> gpus_;
};

Command holder_command(const Machine& machine, const Strings& uuids, int input, int output) {
  if (machine.hosts.size() > 1 || machine.hosts.front().name != machine.local.name)
    refuse("--power-limits sets the limits of this host only, but the ranks are on others; run it on one host");
  if (uuids.empty()) refuse("--power-limits needs ranks on GPUs, and these are on the CPU");
  Strings arguments = {machine.programs.self, limit_holder_command};
  append(arguments, uuids);
  return {.arguments = arguments, .input = input, .output = output, .errors = STDERR_FILENO, .signal_if_orphaned = 0};
}

/// "auto" is five limits from the highest that the GPUs allow down to the lowest.
std::vector<double> parse_limits(const std::string& text, double least, double most) {
  std::vector<double> watts;
  for (int i = 0; i < 5 && text == "auto"; ++i) watts.push_back(most - (most - least) * i / 4);
  for (const std::string& word : text == "auto" ? Strings{} : split(text, ',')) {
    const double limit = watts.emplace_back(parse_integer(trim(word)).value_or(0));
    if (limit < least || limit > most || limit <= 0)
      refuse("--power-limits lists {}, but these GPUs take whole watts from {:g} to {:g}; give such a list, or auto",
             quote(word), least, most);
  }
  return watts;
}

}  // namespace

int hold_power_limits(const Strings& uuids) {
  // A batch scheduler signals every process of a job. This one ends when isograd has.
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGPIPE, SIGTTOU, SIGUSR1, SIGUSR2}) {
    if (std::signal(number, SIG_IGN) == SIG_ERR) return 1;
  }
  const auto say = [](const Json& answer) { std::cout << dump(answer) << '\n' << std::flush; };
  std::optional<Holder> holder;
  try {
    say(holder.emplace(uuids).range());
    for (std::string line; std::getline(std::cin, line);) {
      const Json watts = Json::parse(line);
      if (watts.is_null() && !holder->restore()) fail("the original limits could not be put back");
      if (!watts.is_null()) holder->set(watts.get<double>());
      say(Json::object());
    }
  } catch (const std::exception& error) {
    say({{"error", error.what()}});
  }
  return !holder || holder->restore() ? 0 : 1;
}

PowerLimits::PowerLimits(const Machine& machine, const Strings& uuids, const std::string& asked)
    : holder_(holder_command(machine, uuids, requests_.reader(), answers_.writer())) {
  answers_.close_writer();
  const Json range = answer();
  most_watts_ = range.at("most").get<double>();
  to_try_ = parse_limits(asked, range.at("least").get<double>(), most_watts_);
}

PowerLimits::~PowerLimits() {
  requests_.close_writer();
  holder_.wait();
}

Json PowerLimits::answer() {
  std::string text;
  while (!text.ends_with('\n') && answers_.read_into(text, 1)) {
  }
  if (text.empty())
    fail("the process that holds the power limits {}; check them with nvidia-smi", describe_ending(holder_.wait()));
  Json reply = Json::parse(text);
  if (!reply.contains("error")) return reply;
  holder_.wait();
  fail("the power limits cannot be set: {}. Setting them needs root, and a GPU that has them",
       reply["error"].get<std::string>());
}

void PowerLimits::set(std::optional<double> watts) {
  const std::string request = dump(encode(watts)) + "\n";
  if (write(requests_.writer(), request.data(), request.size()) != std::ssize(request))
    fail("the power limits' holder cannot be reached");
  answer();
}

}  // namespace isograd
