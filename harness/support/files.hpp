#pragma once

#include <cstdint>
#include <exception>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

namespace isograd {

namespace fs = std::filesystem;

/// An open file descriptor, closed on destruction. Every failure is a std::system_error that names the path.
class File {
 public:
  File(fs::path path, int flags);
  File(File&& other) noexcept : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  File& operator=(File&&) = delete;
  ~File();

  int descriptor() const { return descriptor_; }
  void write(const void* data, size_t bytes);
  void write_at(const void* data, size_t bytes, size_t offset);
  void read_at(void* data, size_t bytes, size_t offset) const;
  /// Takes disk space now, so that a full disk cannot fail a later write.
  void reserve(size_t bytes);
  void sync();

 private:
  [[noreturn]] void raise(std::string_view action, int code) const;

  fs::path path_;
  int descriptor_;
};

/// Whether this is a write that found no room: on the disk, in its table of files, or in a quota.
bool is_disk_full(const std::exception& error);
bool has_no_room(const fs::path& folder);
/// For such a write that another process made.
[[noreturn]] void raise_disk_full();

/// Stops once it has `enough` bytes, and may have more by then.
std::string read_file(const fs::path& path, size_t enough = SIZE_MAX);
/// zlib's CRC-32 of a stretch of a file.
uint32_t file_crc32(const fs::path& path, int64_t offset, int64_t bytes);
/// With a leading "~/" replaced, as a shell would not do after KEY= or in a file.
fs::path expand_home(const std::string& path);

enum class Durability { Process, Machine };
/// Readers see the old file or the whole new one, even if this process, or with `Machine` the machine, dies.
void write_atomically(const fs::path& path, std::string_view text, Durability durability = Durability::Process);

/// Makes a network file system look again for what other hosts have put in a folder.
void refresh_folder(const fs::path& folder);

/// A new folder inside another, which is removed with its owner.
class ScratchFolder {
 public:
  explicit ScratchFolder(const fs::path& parent);
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();
  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

/// Holds an exclusive advisory lock on a file, and waits for it.
class FileLock {
 public:
  explicit FileLock(const fs::path& path);

 private:
  File file_;
};

}  // namespace isograd
