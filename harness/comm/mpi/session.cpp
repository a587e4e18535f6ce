#include "harness/comm/mpi/session.hpp"

#include <array>
#include <chrono>
#include <map>
#include <thread>

#include "harness/comm/mpi/queue.hpp"
#include "harness/support/error.hpp"

namespace isograd {
namespace {

/// All the queues of the process. MPI moves only inside its own calls, so whoever waits drives them all.
struct Queues {
  void progress() {
    for (MpiQueue& queue : all) queue.progress();
  }

  std::deque<MpiQueue> all;
};

class MpiWork : public Work {
 public:
  MpiWork(std::shared_ptr<Queues> queues, const MpiQueue& queue, int64_t ticket)
      : queues_(std::move(queues)), queue_(queue), ticket_(ticket) {}

  void wait() override {
    while (queue_.finished() < ticket_) {
      queues_->progress();
      // This costs next to nothing on a core of one's own, and else lets another rank or the judge work.
      if (queue_.finished() < ticket_) std::this_thread::yield();
    }
  }

 private:
  std::shared_ptr<Queues> queues_;
  const MpiQueue& queue_;
  int64_t ticket_;
};

class MpiCommunicator : public Communicator {
 public:
  MpiCommunicator(std::shared_ptr<Queues> queues, MPI_Comm comm)
      : queues_(std::move(queues)), queue_(queues_->all.emplace_back(comm)) {}

  int rank() const override { return queue_.rank(); }
  int size() const override { return queue_.size(); }
  void progress() override { queues_->progress(); }

  CommunicatorPtr subgroup(const std::string& name, const std::vector<int>& ranks) override {
    CommunicatorPtr& known = subgroups_[{name, ranks}];
    if (known) return known;
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Group members = MPI_GROUP_NULL;
    MPI_Comm comm = MPI_COMM_NULL;
    check_mpi(MPI_Comm_group(queue_.comm(), &all), "MPI_Comm_group");
    check_mpi(MPI_Group_incl(all, static_cast<int>(ranks.size()), ranks.data(), &members), "MPI_Group_incl");
    check_mpi(MPI_Comm_create_group(queue_.comm(), members, /*tag=*/1, &comm), "MPI_Comm_create_group");
    MPI_Group_free(&members);
    MPI_Group_free(&all);
    if (comm == MPI_COMM_NULL) fail("rank {} is not a member of the group {}", rank(), name);
    return known = std::make_shared<MpiCommunicator>(queues_, comm);
  }

  Handle issue(const Call& call) override {
    Handle work = std::make_shared<MpiWork>(queues_, queue_, queue_.push(call));
    queue_.progress();
    return work;
  }

 private:
  std::shared_ptr<Queues> queues_;
  MpiQueue& queue_;
  std::map<std::pair<std::string, std::vector<int>>, CommunicatorPtr> subgroups_;
};

}  // namespace

MpiSession::MpiSession(Use use) {
  // LibTorch has threads of its own, but only the main thread communicates.
  int granted = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &granted), "MPI_Init_thread");
  if (granted < MPI_THREAD_FUNNELED)
    fail("this MPI does not allow threads (MPI_THREAD_FUNNELED), which LibTorch starts");
  if (use == Use::Pairs) {
    world_ = std::make_shared<MpiCommunicator>(std::make_shared<Queues>(), MPI_COMM_WORLD);
    return;
  }
  MPI_Comm host = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host), "MPI_Comm_split_type");
  check_mpi(MPI_Comm_rank(host, &local_rank_), "MPI_Comm_rank");
  MPI_Comm_free(&host);

  MPI_Comm world = MPI_COMM_NULL;
  check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &world), "MPI_Comm_dup");
  world_ = std::make_shared<MpiCommunicator>(std::make_shared<Queues>(), world);
}

MpiSession::~MpiSession() {
  if (std::uncaught_exceptions() == 0) MPI_Finalize();
}

void MpiSession::barrier() const {
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Ibarrier(MPI_COMM_WORLD, &request), "MPI_Ibarrier");
  for (int done = 0; done == 0;) {
    world_->progress();
    check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
    if (done == 0) std::this_thread::sleep_for(std::chrono::microseconds(300));
  }
}

std::string MpiSession::library_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  check_mpi(MPI_Get_library_version(text.data(), &length), "MPI_Get_library_version");
  std::string line = split(split(text.data(), '\n').front(), ',').front();
  std::ranges::replace(line, '\t', ' ');
  Strings words = split(line, ' ');
  std::erase_if(words, [](const std::string& word) { return word.empty() || word == "Version:"; });
  return join(words, " ");
}

}  // namespace isograd
