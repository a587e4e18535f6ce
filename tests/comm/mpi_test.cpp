#include <gtest/gtest.h>

#include "harness/comm/mpi/session.hpp"
#include "tests/comm/contract.hpp"

namespace isograd {
namespace {

const MpiSession& session() {
  static const MpiSession mpi;
  return mpi;
}

TEST(Mpi, KeepsTheContract) { expect_communicator_contract(*session().world()); }

/// Plain MPI would buffer so small a message and go on, and so hide a schedule that hangs on NCCL.
TEST(Mpi, ASendHoldsBackItsGroupsLaterCallsUntilItIsReceived) {
  Communicator& world = *session().world();
  if (world.rank() < 3) {
    const CommunicatorPtr group = world.subgroup("three", {0, 1, 2});
    const at::Tensor box = at::zeros({1});
    Handle work = finished_work();
    if (world.rank() == 0) {
      group->send(at::ones({1}), 1);
      work = group->send(at::ones({1}), 2);
    }
    if (world.rank() == 2) work = group->receive(box, 0);
    for (int round = 0; round < 20; ++round) session().barrier();
    EXPECT_EQ(box.item<float>(), 0);
    session().barrier();
    if (world.rank() == 1) work = group->receive(box, 0);
    work->wait();
    EXPECT_EQ(box.item<float>(), world.rank() == 0 ? 0 : 1);
  } else {
    for (int round = 0; round < 21; ++round) session().barrier();
  }
}

}  // namespace
}  // namespace isograd

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  isograd::session();
  return RUN_ALL_TESTS();
}
