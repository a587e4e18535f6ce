#include "harness/launch/last_output.hpp"

#include <fcntl.h>

#include <deque>

#include "harness/support/text.hpp"

namespace isograd {
namespace {

constexpr size_t most_lines = 12;
constexpr size_t most_frames = 6;

/// As LibTorch, gdb, glibc and Open MPI print them.
bool is_native_frame(const std::string& line) {
  return glob_matches("*frame #[0-9]*: *", line) || glob_matches("#[0-9]* *", line) || glob_matches("*[[]0x*]", line);
}

/// A Python frame's first line, whose source then follows, indented. torch.distributed puts the rank before each.
bool is_python_frame(const std::string& line) { return glob_matches("*  File \"*\", line [0-9]*", line); }
bool is_indented(const std::string& line) { return line.starts_with("    ") || glob_matches("[[]rank*]:     *", line); }

}  // namespace

std::string last_output(const fs::path& log) {
  std::error_code error;
  const size_t size = fs::file_size(log, error);
  if (error) return {};
  std::string tail(std::min<size_t>(size, 1 << 18), '\0');
  File(log, O_RDONLY).read_at(tail.data(), tail.size(), size - tail.size());

  std::deque<std::string> said;
  std::deque<std::string> frames;
  size_t native_frames = 0;  // In a row. Their innermost comes first, and Python's last.
  size_t since_frame = 0;
  bool in_python = false;
  for (const std::string& whole : split(trim(tail), '\n')) {
    const std::string line = whole.substr(0, 2000);
    if (line.ends_with("Traceback (most recent call last):")) continue;
    const bool is_native = is_native_frame(line);
    in_python = is_python_frame(line) || (in_python && is_indented(line));
    native_frames = is_native ? native_frames + 1 : 0;
    since_frame = is_native || in_python ? 0 : since_frame + 1;
    if (native_frames <= most_frames) (since_frame == 0 ? frames : said).push_back(line);
    if (said.size() > most_lines) said.pop_front();
    if (frames.size() > most_lines + most_frames) frames.pop_front();
    // They were of an error that the process outlived.
    if (since_frame > 4 * most_lines) frames.clear();
  }
  return join(said, "\n") + (frames.empty() ? "" : "\nThe innermost frames:\n" + join(frames, "\n"));
}

}  // namespace isograd
