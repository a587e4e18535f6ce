#pragma once

#include <map>
#include <optional>
#include <string>

namespace isograd {

using Variables = std::map<std::string, std::string>;

/// What a launcher tells a process through its environment.
struct Launched {
  int rank = 0;
  std::optional<int> world_size;
  std::optional<int> local_rank;
};

/// Launchers nest, so this takes the innermost, and never mixes two. torchrun is the innermost only around a user's
/// job: a container may hand its variables to isograd, which then starts another launcher.
std::optional<Launched> launched_as(const Variables& variables, bool torchrun_first);

}  // namespace isograd
