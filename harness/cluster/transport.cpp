#include "harness/cluster/transport.hpp"

#include <fstream>

#include "harness/support/system.hpp"
#include "harness/support/text.hpp"

namespace isograd {
namespace {

/// From a line such as "... NCCL INFO Channel 00/0 : 1[1] -> 2[0] [send] via NET/IB/0/GDRDMA".
std::optional<std::string> transport_in(const std::string& line) {
  const size_t via = line.rfind(" via ");
  if (via == std::string::npos || line.find("NCCL INFO ") == std::string::npos) return std::nullopt;
  const Strings parts = split(trim(line.substr(via + 5)), '/');
  const std::string& kind = parts.front();
  if (kind == "SHM") return kind;
  if (parts.size() < 2 || (kind != "P2P" && kind != "NET" && kind != "COLLNET")) return std::nullopt;
  return printable(
      fmt::format("{}/{}{}", kind, parts[1], line.find("/GDRDMA", via) == std::string::npos ? "" : "/GDRDMA"));
}

}  // namespace

std::map<std::string, std::string> transport_variables(const fs::path& log) {
  const std::string level = lower(environment_variable("NCCL_DEBUG").value_or(""));
  if (level == "info" || level == "trace" || environment_variable("NCCL_DEBUG_FILE")) return {};
  // NCCL reads a percent sign in the name as the start of a field.
  return {{"NCCL_DEBUG", "INFO"},
          {"NCCL_DEBUG_SUBSYS", "INIT,P2P,SHM"},
          {"NCCL_DEBUG_FILE", join(split(log.string(), '%'), "%%")}};
}

void TransportReader::read(const fs::path& log) {
  std::ifstream file(log);
  std::streamoff& offset = offsets_[log];
  file.seekg(offset);
  // A last line with no end is still being written.
  for (std::string line; std::getline(file, line) && !file.eof(); offset += std::ssize(line) + 1) {
    if (const std::optional<std::string> transport = transport_in(line)) found_.insert(*transport);
  }
}

std::optional<Finding> find_sockets(const Strings& transports) {
  if (!contains(transports, "NET/Socket")) return std::nullopt;
  std::string cause =
      "If the hosts have InfiniBand, RoCE or EFA, NCCL did not find it: check the verbs library or "
      "the network plugin, /dev/infiniband in a container, and NCCL_IB_HCA.";
  if (environment_variable("NCCL_IB_DISABLE") == "1") cause = "NCCL_IB_DISABLE=1 asks for that.";
  if (lower(environment_variable("NCCL_NET").value_or("")) == "socket") cause = "NCCL_NET asks for that.";
  return Finding{.code = Code::SocketTransport,
                 .message = "NCCL carried tensors over plain TCP sockets, its slowest transport. " + cause};
}

}  // namespace isograd
