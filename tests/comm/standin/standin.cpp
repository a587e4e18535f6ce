#include "tests/comm/standin/standin.hpp"

#include <ATen/ATen.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>

#include "tests/device/standin.hpp"

struct CUstream_st {
  int device;
  c10::Stream stream;
  int64_t latest = 0;  ///< The device's count of calls, after this stream's latest.
};

struct ncclComm {
  std::vector<int>* devices;  ///< Of all its ranks. The address stands for the whole communicator.
  int rank;
};

namespace isograd::standin {
namespace {

enum class Kind { AllReduce, AllGather, ReduceScatter, Send, Receive };

struct Op {
  Kind kind;
  ncclComm* comm;
  const void* input;
  void* output;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t reduction = ncclSum;
  int peer = -1;
  // The buffers' addresses on the host.
  std::shared_ptr<void> source = {};
  std::shared_ptr<void> target = {};
};

/// One call, or one group of calls.
struct Kernel {
  std::vector<Op> unfinished;
};

struct Device {
  std::deque<Kernel> queue;
  int64_t finished = 0;
  int64_t awaited = 0;
  bool aborted = false;
};

struct World {
  std::mutex mutex;
  std::condition_variable changed;
  int threads = 0;
  int64_t ids = 0;
  std::map<int64_t, std::vector<int>> communicators;
  std::map<int, Device> devices;
  std::deque<CUstream_st> streams;
  std::deque<ncclComm> comms;
  std::vector<std::string> violations;
  bool failed = false;
  bool buffers_sends = false;
  /// By communicator, sender and receiver.
  std::map<std::tuple<const void*, int, int>, std::deque<at::Tensor>> buffered;
  int live = 0;
};

struct Thread {
  int device = -1;
  int group_depth = 0;
  std::vector<Op> grouped;
  cudaStream_t stream = nullptr;
};

World& world() {
  static World instance;
  return instance;
}

Thread& thread() {
  thread_local Thread instance;
  return instance;
}

ncclResult_t violate(const std::string& rule) {
  world().violations.push_back(rule);
  world().failed = true;
  world().changed.notify_all();
  return ncclInvalidUsage;
}

at::ScalarType dtype_of(ncclDataType_t type) {
  static const std::map<ncclDataType_t, at::ScalarType> types = {
      {ncclUint8, at::kByte},    {ncclInt64, at::kLong},     {ncclFloat16, at::kHalf},
      {ncclFloat32, at::kFloat}, {ncclFloat64, at::kDouble}, {ncclBfloat16, at::kBFloat16}};
  return types.at(type);
}

size_t bytes_of(const Op& op) { return op.count * at::elementSize(dtype_of(op.type)); }

at::Tensor view(const std::shared_ptr<void>& data, size_t count, ncclDataType_t type) {
  return at::from_blob(data.get(), {static_cast<int64_t>(count)}, dtype_of(type));
}

/// The first op of the kernel that a device is running, among those that `wanted` accepts.
template <class Wanted>
Op* running(int device, Wanted wanted) {
  std::deque<Kernel>& queue = world().devices[device].queue;
  if (queue.empty()) return nullptr;
  const auto found = std::ranges::find_if(queue.front().unfinished, wanted);
  return found == queue.front().unfinished.end() ? nullptr : &*found;
}

void finish(const Op* op) {
  Device& device = world().devices[op->comm->devices->at(op->comm->rank)];
  std::vector<Op>& ops = device.queue.front().unfinished;
  ops.erase(ops.begin() + (op - ops.data()));
  if (!ops.empty()) return;
  device.queue.pop_front();
  ++device.finished;
}

bool deliver(const at::Tensor& sent, const Op* receive) {
  if (std::cmp_not_equal(sent.numel(), receive->count) || sent.scalar_type() != dtype_of(receive->type))
    return violate("a send and its receive differ") == ncclSuccess;
  view(receive->target, receive->count, receive->type).copy_(sent);
  finish(receive);
  return true;
}

/// Moves the next message between the two ranks that a send or a receive joins.
bool try_transfer(const Op& any) {
  const std::vector<int>& devices = *any.comm->devices;
  const int from = any.kind == Kind::Send ? any.comm->rank : any.peer;
  const int to = any.kind == Kind::Send ? any.peer : any.comm->rank;
  const auto first = [&](Kind kind, int rank, int peer) {
    return running(devices.at(rank),
                   [&](const Op& op) { return op.kind == kind && op.comm->devices == &devices && op.peer == peer; });
  };
  const Op* send = first(Kind::Send, from, to);
  const Op* receive = first(Kind::Receive, to, from);
  std::deque<at::Tensor>& slots = world().buffered[{&devices, from, to}];
  if (receive != nullptr && !slots.empty()) {
    const at::Tensor sent = slots.front();
    slots.pop_front();
    return deliver(sent, receive);
  }
  if (send == nullptr) return false;
  const at::Tensor sent = view(send->source, send->count, send->type);
  // NCCL_STEPS, and the default of NCCL_P2P_NVL_CHUNKSIZE.
  const bool fits = world().buffers_sends && slots.size() < 8 && sent.nbytes() <= (512U << 10U);
  if (receive != nullptr ? !deliver(sent, receive) : !fits) return false;
  if (receive == nullptr) slots.push_back(sent.clone());
  finish(send);
  return true;
}

bool try_collective(const Op& first) {
  std::vector<const Op*> ops;
  for (const int device : *first.comm->devices) {
    const Op* op =
        running(device, [&](const Op& other) { return other.comm->devices == first.comm->devices && other.peer < 0; });
    if (op == nullptr) return false;
    if (std::tie(op->kind, op->count, op->type, op->reduction) !=
        std::tie(first.kind, first.count, first.type, first.reduction)) {
      return violate("the ranks of a collective differ") == ncclSuccess;
    }
    ops.push_back(op);
  }
  std::vector<at::Tensor> inputs(ops.size());
  std::ranges::transform(ops, inputs.begin(), [&](const Op* op) {
    return view(op->source, op->count * (op->kind == Kind::ReduceScatter ? ops.size() : 1), op->type);
  });
  const at::Tensor all = at::stack(inputs);
  const at::Tensor reduced = first.reduction == ncclSum ? all.sum(0) : all.amax(0);
  const at::Tensor result = first.kind == Kind::AllGather ? all.flatten() : reduced;
  for (const Op* op : ops) {
    const auto count = static_cast<int64_t>(op->count);
    const at::Tensor own = op->kind == Kind::ReduceScatter ? result.narrow(0, op->comm->rank * count, count) : result;
    view(op->target, own.numel(), op->type).copy_(own);
    finish(op);
  }
  return true;
}

bool run_one() {
  for (auto& [index, device] : world().devices) {
    if (device.queue.empty() || world().failed) continue;
    for (const Op& op : device.queue.front().unfinished) {
      if (op.peer >= 0 ? try_transfer(op) : try_collective(op)) return true;
    }
  }
  return false;
}

void check_for_hang() {
  const auto waiting = std::ranges::count_if(
      world().devices, [](const auto& entry) { return entry.second.awaited > entry.second.finished; });
  if (waiting > 0 && waiting == world().threads && !world().failed) violate("hang: every rank waits");
}

bool overlaps_wrongly(const Op& op) {
  if (op.kind != Kind::AllGather && op.kind != Kind::ReduceScatter) return false;
  const auto bytes = static_cast<std::ptrdiff_t>(bytes_of(op));
  const auto* whole = static_cast<const char*>(op.kind == Kind::AllGather ? op.output : op.input);
  const auto* shard = static_cast<const char*>(op.kind == Kind::AllGather ? op.input : op.output);
  return shard + bytes > whole && shard < whole + bytes * std::ssize(*op.comm->devices) &&
         shard != whole + bytes * op.comm->rank;
}

void use_buffers(Op& op, const c10::Stream& stream) {
  using standin_device::Access;
  const auto bytes = [&](Kind if_whole) { return bytes_of(op) * (op.kind == if_whole ? op.comm->devices->size() : 1); };
  if (op.kind != Kind::Receive)
    op.source = standin_device::use(stream, op.input, bytes(Kind::ReduceScatter), Access::Read);
  if (op.kind != Kind::Send) op.target = standin_device::use(stream, op.output, bytes(Kind::AllGather), Access::Write);
}

ncclResult_t launch() {
  const std::scoped_lock lock(world().mutex);
  CUstream_st& stream = *thread().stream;
  Kernel kernel{std::exchange(thread().grouped, {})};
  for (Op& op : kernel.unfinished) {
    if (op.comm->devices->at(op.comm->rank) != stream.device) return violate("the stream is of another device");
    if (overlaps_wrongly(op)) return violate("buffers overlap, but not in place");
    try {
      use_buffers(op, stream.stream);
    } catch (const c10::Error& error) {
      return violate(error.what_without_backtrace());
    }
  }
  Device& device = world().devices[stream.device];
  device.queue.push_back(std::move(kernel));
  stream.latest = device.finished + std::ssize(device.queue);
  // Waiters are not woken yet: the call stays queued while its caller records an event.
  return ncclSuccess;
}

ncclResult_t enqueue(const Op& op, cudaStream_t stream) {
  thread().grouped.push_back(op);
  thread().stream = stream;
  return thread().group_depth > 0 ? ncclSuccess : launch();
}

}  // namespace

void reset(int threads, bool buffers_sends) {
  world().buffers_sends = buffers_sends;
  world().buffered.clear();
  world().live = 0;
  world().threads = threads;
  world().communicators.clear();
  world().devices.clear();
  world().violations.clear();
  world().failed = false;
}

void thread_done() {
  const std::scoped_lock lock(world().mutex);
  --world().threads;
  world().changed.notify_all();
}

std::vector<std::string> violations() { return world().violations; }

int live_communicators() {
  const std::scoped_lock lock(world().mutex);
  return world().live;
}

void break_link() {
  const std::scoped_lock lock(world().mutex);
  world().failed = true;
}

void set_device(int device) { thread().device = device; }

cudaStream_t make_stream(const c10::Stream& stream) {
  const std::scoped_lock lock(world().mutex);
  return &world().streams.emplace_back(CUstream_st{thread().device, stream});
}

int64_t record(cudaStream_t stream) { return stream->latest; }

bool has_passed(cudaStream_t stream, int64_t event) {
  const std::scoped_lock lock(world().mutex);
  return world().devices[stream->device].finished >= event;
}

void wait(cudaStream_t stream, int64_t event) {
  std::unique_lock lock(world().mutex);
  Device& device = world().devices[stream->device];
  device.awaited = std::max(device.awaited, event);
  while (device.finished < event && !device.aborted) {
    if (run_one()) {
      world().changed.notify_all();
      continue;
    }
    check_for_hang();
    world().changed.wait(lock);
  }
  // Others may be waiting for calls that this thread has queued since they last looked.
  world().changed.notify_all();
}

}  // namespace isograd::standin

using isograd::standin::Device, isograd::standin::enqueue, isograd::standin::Kind, isograd::standin::launch,
    isograd::standin::thread, isograd::standin::violate, isograd::standin::world;

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote error" : "invalid usage";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  const std::scoped_lock lock(world().mutex);
  std::memcpy(uniqueId, &++world().ids, sizeof world().ids);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
  std::unique_lock lock(world().mutex);
  int64_t id = 0;
  std::memcpy(&id, &commId, sizeof id);
  if (id == 0) return violate("the id was not shared");
  if (thread().device < 0) return violate("no device is set");
  std::vector<int>& devices = world().communicators.try_emplace(id, nranks, -1).first->second;
  if (std::ranges::count(devices, thread().device) > 0) return violate("two ranks share a device");
  devices.at(rank) = thread().device;
  world().changed.notify_all();
  world().changed.wait(lock, [&] { return world().failed || std::ranges::count(devices, -1) == 0; });
  ++world().live;
  *comm = &world().comms.emplace_back(ncclComm{&devices, rank});
  return std::ranges::count(devices, -1) == 0 ? ncclSuccess : ncclRemoteError;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*comm*/, ncclResult_t* asyncError) {
  const std::scoped_lock lock(world().mutex);
  *asyncError = world().failed ? ncclRemoteError : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const std::scoped_lock lock(world().mutex);
  --world().live;
  world().devices[comm->devices->at(comm->rank)].aborted = true;
  world().changed.notify_all();
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const std::scoped_lock lock(world().mutex);
  --world().live;
  const Device& device = world().devices[comm->devices->at(comm->rank)];
  if (device.aborted) return violate("a communicator was destroyed after an error");
  return device.queue.empty() ? ncclSuccess : violate("a communicator was destroyed with calls queued");
}

ncclResult_t ncclGroupStart() {
  ++thread().group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() { return --thread().group_depth > 0 || thread().grouped.empty() ? ncclSuccess : launch(); }

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return enqueue({Kind::AllReduce, comm, sendbuff, recvbuff, count, datatype, op}, stream);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream) {
  return enqueue({Kind::AllGather, comm, sendbuff, recvbuff, sendcount, datatype}, stream);
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount, ncclDataType_t datatype,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return enqueue({Kind::ReduceScatter, comm, sendbuff, recvbuff, recvcount, datatype, op}, stream);
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return enqueue({Kind::Send, comm, sendbuff, nullptr, count, datatype, ncclSum, peer}, stream);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return enqueue({Kind::Receive, comm, nullptr, recvbuff, count, datatype, ncclSum, peer}, stream);
}
