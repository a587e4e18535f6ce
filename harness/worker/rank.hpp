#pragma once

#include "harness/comm/gpu.hpp"
#include "harness/comm/mpi/session.hpp"
#include "harness/parallel/engine.hpp"
#include "harness/protocol/triage.hpp"
#include "harness/spec/case.hpp"
#include "harness/worker/meter.hpp"

namespace isograd {

/// One rank of a launch. It runs each case twice: traced with deterministic kernels, then timed with neither.
class Rank {
 public:
  Rank(const Job& job, const MpiSession& session, FlightRecord& record);
  /// One that trains alone, with no MPI.
  Rank(const Job& job, int local_rank, FlightRecord& record);

  void run(const LaunchFolder& launch);
  CaseEnding perform(const Case& c, const JobCase& item);
  /// Exchanges whole numbers with the other rank of `pair`, over the job's backend.
  PairExchange exchange_with(const CommunicatorPtr& pair, const std::function<CommunicatorPtr(CommunicatorPtr)>& wrap);

 private:
  void traced_pass(const Case& c, const fs::path& trace);
  void trace_steps(Engine& engine, const Case& c, Range steps, const fs::path& trace);
  Training digest_pass(const Case& c);
  void timed_pass(const Case& c, const fs::path& trace, Mode mode);

  /// Null on a rank that the layout leaves out, as the smaller layout of a resume case does. Only the timed pass has a
  /// mode.
  std::unique_ptr<Engine> make_engine(const Case& c, const Layout& layout, const std::string& fault,
                                      std::optional<Mode> mode = {});
  trace::Manifest blank_manifest(int step) const;
  trace::Manifest end_step(Engine& engine, int step);
  void barrier();
  static std::optional<std::string> uuid_of(at::Device device);

  const Job& job_;
  const MpiSession* session_ = nullptr;
  FlightRecord& record_;
  int rank_ = 0;
  at::Device device_;
  std::optional<std::string> uuid_ = uuid_of(device_);
  Meter meter_{device_, record_};
  std::shared_ptr<GpuWorld> nccl_;  ///< Null under MPI.
  CommunicatorPtr world_;
};

}  // namespace isograd
