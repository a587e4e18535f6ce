#include "harness/comm/logged.hpp"

#include <deque>
#include <numeric>

namespace isograd {
namespace {

/// The calls of one group that nobody has waited for, oldest first.
struct Backlog {
  CallObserver& observer;
  std::deque<std::pair<int64_t, Handle>> calls;
};

class LoggedWork : public Work {
 public:
  LoggedWork(std::shared_ptr<Backlog> backlog, int64_t number) : backlog_(std::move(backlog)), number_(number) {}

  /// Waits for the group's earlier calls first. They end first anyway, and a hang then names the call that is stuck.
  void wait() override {
    auto& [observer, calls] = *backlog_;
    if (calls.empty() || calls.front().first > number_) return;
    observer.enter();
    for (; !calls.empty() && calls.front().first <= number_; calls.pop_front()) {
      observer.awaiting(calls.front().first);
      calls.front().second->wait();
    }
    observer.leave();
  }

 private:
  std::shared_ptr<Backlog> backlog_;
  int64_t number_;
};

class Logged : public ForwardingCommunicator {
 public:
  Logged(CommunicatorPtr inner, GroupLabel label, CallObserver& observer)
      : ForwardingCommunicator(std::move(inner)),
        label_(std::move(label)),
        observer_(observer),
        backlog_(std::make_shared<Backlog>(Backlog{observer, {}})) {}

  CommunicatorPtr subgroup(const std::string& name, const std::vector<int>& ranks) override {
    GroupLabel label{name, {}};
    for (const int rank : ranks) label.ranks.push_back(label_.ranks.at(rank));
    observer_.joining(label);
    observer_.enter();
    CommunicatorPtr inner = ForwardingCommunicator::subgroup(name, ranks);
    observer_.leave();
    return std::make_shared<Logged>(std::move(inner), std::move(label), observer_);
  }

  void progress() override {
    observer_.enter();
    ForwardingCommunicator::progress();
    observer_.leave();
  }

  Handle issue(const Call& call) override {
    const int64_t number = observer_.issuing(label_, call);
    observer_.enter();
    backlog_->calls.emplace_back(number, ForwardingCommunicator::issue(call));
    observer_.leave();
    return std::make_shared<LoggedWork>(backlog_, number);
  }

 private:
  GroupLabel label_;
  CallObserver& observer_;
  std::shared_ptr<Backlog> backlog_;
};

}  // namespace

CommunicatorPtr logged(CommunicatorPtr world, CallObserver& observer) {
  GroupLabel label{"world", std::vector<int>(world->size())};
  std::iota(label.ranks.begin(), label.ranks.end(), 0);
  return std::make_shared<Logged>(std::move(world), std::move(label), observer);
}

}  // namespace isograd
