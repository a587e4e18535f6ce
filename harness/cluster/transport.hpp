#pragma once

#include <map>
#include <set>

#include "reports/model/result.hpp"

// NCCL tells which transport it chose only in its log.

namespace isograd {

/// Makes NCCL log its connections to this file. Empty if the user has chosen where or how much it logs.
std::map<std::string, std::string> transport_variables(const fs::path& log);

/// Follows logs as they grow.
class TransportReader {
 public:
  void read(const fs::path& log);
  /// Such as "P2P/CUMEM", "SHM", "NET/IB/GDRDMA" or "NET/Socket".
  Strings found() const { return {found_.begin(), found_.end()}; }

 private:
  std::map<fs::path, std::streamoff> offsets_;
  std::set<std::string> found_;
};

/// A warning, if any connection went over plain sockets.
std::optional<Finding> find_sockets(const Strings& transports);

}  // namespace isograd
