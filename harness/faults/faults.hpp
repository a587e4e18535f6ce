#pragma once

#include "harness/parallel/engine.hpp"

namespace isograd {

/// The native engine with one fault of harness/spec/fault_catalog planted in it. A fault is an edit of the rank's
/// plan, a replaced policy, or a wrapper around the communicator or the engine; the engine itself knows of none.
std::unique_ptr<Engine> make_faulty_engine(const std::string& fault, EngineSetup setup);

/// `bit-flip` for the collective benchmarks: the last rank's first all-reduce result loses one bit.
CommunicatorPtr with_flipped_bit(const CommunicatorPtr& world);
/// Each call takes as long as at 20 MB/s.
CommunicatorPtr with_slow_link(const CommunicatorPtr& world);

// Each of these plants the fault if it is of its kind, and says whether it was.
bool plant_in_plan(const std::string& fault, EngineSetup& setup);
bool plant_in_policies(const std::string& fault, EngineSetup& setup);
bool plant_in_communicator(const std::string& fault, EngineSetup& setup);

}  // namespace isograd
