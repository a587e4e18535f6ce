#include "tests/comm/contract.hpp"

#include <gmock/gmock.h>

#include "harness/support/text.hpp"

namespace isograd {
namespace {

/// Encodes rank and index, in whole numbers so small that every dtype holds their sums exactly.
at::Tensor pattern(int rank, int64_t count, const at::TensorOptions& options) {
  return ((at::arange(count) * 3 + rank * 5) % 32).to(options);
}

std::vector<at::Tensor> all_patterns(const Communicator& group, int64_t count, const at::TensorOptions& options) {
  std::vector<at::Tensor> all(group.size());
  for (int rank = 0; rank < group.size(); ++rank) all[rank] = pattern(rank, count, options);
  return all;
}

void expect_all_reduce(Communicator& group, int64_t count, const at::TensorOptions& options) {
  const at::Tensor all = at::stack(all_patterns(group, count, options));
  const at::Tensor sum = all[group.rank()].clone();
  const at::Tensor largest = sum.clone();
  const Handle first = group.all_reduce(sum);
  group.all_reduce(largest, Reduction::Max)->wait();
  first->wait();
  EXPECT_TRUE(sum.equal(all.sum(0)));
  EXPECT_TRUE(largest.equal(all.amax(0)));
}

void expect_gather_and_scatter(Communicator& group, int64_t count, const at::TensorOptions& options, bool in_place) {
  const auto own_part = [&](const at::Tensor& whole) { return whole.narrow(0, group.rank() * count, count); };
  const at::Tensor gathered = at::zeros({count * group.size()}, options);
  const at::Tensor own = pattern(group.rank(), count, options);
  group.all_gather(gathered, in_place ? own_part(gathered).copy_(own) : own)->wait();
  EXPECT_TRUE(gathered.equal(at::cat(all_patterns(group, count, options))));

  const at::Tensor whole = pattern(group.rank(), count * group.size(), options);
  const at::Tensor shard = in_place ? own_part(whole) : at::zeros({count}, options);
  group.reduce_scatter(shard, whole)->wait();
  EXPECT_TRUE(shard.equal(own_part(at::stack(all_patterns(group, count * group.size(), options)).sum(0))));
}

void expect_ring(Communicator& group, int64_t count, const at::TensorOptions& options) {
  const int next = (group.rank() + 1) % group.size();
  const int previous = (group.rank() + group.size() - 1) % group.size();
  const at::Tensor first = at::zeros({count}, options);
  const at::Tensor second = at::zeros({count}, options);
  // The tensors sent are temporaries: the backend must keep them alive.
  const Handle work = group.exchange({{true, next, pattern(group.rank(), count, options)},
                                      {true, next, -pattern(group.rank(), count, options)},
                                      {false, previous, first},
                                      {false, previous, second}});
  work->wait();
  EXPECT_TRUE(first.equal(pattern(previous, count, options)));
  EXPECT_TRUE(second.equal(-first));
}

/// Rank a sends rank b (a + 2b) mod 3 rows, so some pairs have none.
void expect_uneven_all_to_all(Communicator& group, int64_t count, const at::TensorOptions& options) {
  const auto block = [&](int from, int to) {
    return pattern(from * group.size() + to, count, options).repeat({(from + 2 * to) % 3, 1});
  };
  std::vector<at::Tensor> sent;
  std::vector<at::Tensor> wanted;
  std::vector<PeerRows> leaving;
  std::vector<PeerRows> arriving;
  const auto add = [](std::vector<PeerRows>& blocks, int peer, const at::Tensor& rows) {
    const int64_t first = blocks.empty() ? 0 : blocks.back().rows.end;
    blocks.push_back({peer, {first, first + rows.size(0)}});
  };
  for (int peer = 0; peer < group.size(); ++peer) {
    add(leaving, peer, sent.emplace_back(block(group.rank(), peer)));
    add(arriving, peer, wanted.emplace_back(block(peer, group.rank())));
  }
  const at::Tensor output = at::full_like(at::cat(wanted), -1);
  group.all_to_all(output, arriving, at::cat(sent), leaving)->wait();
  EXPECT_TRUE(output.equal(at::cat(wanted)));
}

void expect_calls(Communicator& group, at::Device device) {
  for (const at::ScalarType dtype : {at::kDouble, at::kFloat, at::kBFloat16, at::kHalf}) {
    const at::TensorOptions options = at::dtype(dtype).device(device);
    for (const int64_t count : {0, 1, 37, 40000}) {
      SCOPED_TRACE(fmt::format("{} of {} on rank {} of {}", count, at::toString(dtype), group.rank(), group.size()));
      expect_all_reduce(group, count, options);
      for (const bool in_place : {false, true}) expect_gather_and_scatter(group, count, options, in_place);
      expect_uneven_all_to_all(group, count, options);
      if (group.size() > 1) expect_ring(group, count, options);
    }
  }
}

}  // namespace

void expect_communicator_contract(Communicator& world, at::Device device) {
  expect_calls(world, device);
  std::vector<int> alike;
  for (int rank = world.rank() % 2; rank < world.size(); rank += 2) alike.push_back(rank);
  const CommunicatorPtr half = world.subgroup("parity", alike);
  EXPECT_EQ(half->rank(), world.rank() / 2);
  expect_calls(*half, device);
  const auto throws = [](const char* text) {
    return testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr(text));
  };
  EXPECT_THAT([&] { world.all_gather(at::zeros({world.size() + 1}), at::zeros({2, 7})); }, throws("got a shard of"));
  EXPECT_THAT([&] { world.send(at::zeros({1}), world.rank()); }, throws("cannot exchange with"));
}

}  // namespace isograd
