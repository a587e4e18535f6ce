#include "harness/worker/triage.hpp"

#include "harness/faults/faults.hpp"
#include "harness/support/process.hpp"
#include "harness/support/system.hpp"
#include "harness/worker/rank.hpp"

namespace isograd {
namespace {

class TriageRank {
 public:
  TriageRank(const LaunchFolder& launch, int launched_as, FlightRecord& record)
      : launch_(launch),
        job_(decode<TriageJob>(read_json(launch.job()))),
        own_(job_.ranks.at(launched_as)),
        record_(record) {}

  void serve() {
    for (int number = 0;; ++number) {
      record_.activity = FlightRecord::Activity::AtBarrier;
      for (; !fs::exists(order_path(launch_, number)); refresh_folder(launch_.path)) sleep_for(0.01);
      const auto order = decode<Order>(read_json(order_path(launch_, number)));
      if (order.task == Order::Task::Leave) return;
      if (!contains(order.ranks, own_)) continue;
      record_.begin_case();
      record_.activity = FlightRecord::Activity::Computing;
      write_json(launch_.done(answer_name(number, own_)), follow(order));
    }
  }

 private:
  /// A rank that gets no work never touches its device, which may be dead.
  Rank& rank() {
    const auto local = parse_integer(environment_variable(local_rank_variable).value_or("")).value_or(0);
    return rank_ ? *rank_ : rank_.emplace(job_.job, static_cast<int>(local), record_);
  }

  Json follow(const Order& order) {
    if (order.task == Order::Task::Connect) {
      session_.emplace(MpiSession::Use::Pairs);
      return Json::object();
    }
    if (order.task != Order::Task::Pair) return train(order.task == Order::Task::Trace);
    const auto place = static_cast<size_t>(std::ranges::find(order.ranks, own_) - order.ranks.begin());
    return encode(exchange(order.ranks.at(place ^ 1U)));
  }

  Json train(bool is_traced) {
    JobCase item = job_.job.cases.front();
    item.trace = trace_of_rank(item.trace, own_);
    item.mode = is_traced ? Mode::TraceAndTime : Mode::Digest;
    for (const PlantedFault& fault : job_.faults) {
      if (fault.rank == own_ && fault.kind == PlantedFault::Kind::Hang) hang();
      if (fault.rank == own_ && fault.kind == PlantedFault::Kind::OfEngine) item.config["inject"] = fault.name;
    }
    if (is_traced) item.config["timed_steps"] = 0;
    return rank().perform(resolve_case(item.config), item).result;
  }

  PairExchange exchange(int other) {
    const auto launched = [&](int rank) {
      return static_cast<int>(std::ranges::find(job_.ranks, rank) - job_.ranks.begin());
    };
    const auto plant = [&](CommunicatorPtr link) {
      for (const PlantedFault& fault : job_.faults) {
        if (!fault.strikes(own_, other)) continue;
        if (fault.kind == PlantedFault::Kind::CutLink) hang();
        if (fault.kind == PlantedFault::Kind::SlowLink) link = with_slow_link(link);
        if (fault.kind == PlantedFault::Kind::CorruptLink) link = with_flipped_bit(link);
      }
      return link;
    };
    const std::vector members = {launched(std::min(own_, other)), launched(std::max(own_, other))};
    if (!session_) fail("the ranks are paired before they are connected");
    const CommunicatorPtr link = session_->world()->subgroup("pair", members);
    return rank().exchange_with(link, plant);
  }

  [[noreturn]] static void hang() {
    for (;;) sleep_for(1);
  }

  const LaunchFolder& launch_;
  TriageJob job_;
  int own_;
  FlightRecord& record_;
  std::optional<MpiSession> session_;
  std::optional<Rank> rank_;
};

}  // namespace

void serve_triage(const LaunchFolder& launch, int launched_as, FlightRecord& record) {
  TriageRank(launch, launched_as, record).serve();
}

}  // namespace isograd
