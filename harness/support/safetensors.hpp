#pragma once

#include <map>

#include "harness/support/files.hpp"
#include "harness/support/range.hpp"

namespace isograd {

struct SafetensorsEntry {
  std::string dtype;  ///< As the format spells it, such as "BF16".
  Shape shape;
  Range bytes;  ///< In the file.
};

/// Reads a file's header alone. Throws std::exception if that is malformed, or if the file is cut short.
std::map<std::string, SafetensorsEntry> read_safetensors_header(const fs::path& path);

}  // namespace isograd
