#include "harness/support/files.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "harness/support/system.hpp"
#include "harness/support/text.hpp"

namespace isograd {

File::File(fs::path path, int flags)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) raise("open", errno);
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

void File::raise(std::string_view action, int code) const {
  throw std::system_error(code, std::generic_category(),
                          fmt::format("cannot {} {}", action, printable(path_.string())));
}

void File::write(const void* data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = ::write(descriptor_, static_cast<const char*>(data) + done, bytes - done);
    if (count < 0 && errno != EINTR) raise("write", errno);
    done += static_cast<size_t>(std::max<ssize_t>(count, 0));
  }
}

void File::write_at(const void* data, size_t bytes, size_t offset) {
  if (lseek(descriptor_, static_cast<off_t>(offset), SEEK_SET) < 0) raise("write", errno);
  write(data, bytes);
}

void File::read_at(void* data, size_t bytes, size_t offset) const {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(descriptor_, static_cast<char*>(data) + done, bytes - done, static_cast<off_t>(offset + done));
    if (count == 0) raise("read", ENODATA);
    if (count < 0 && errno != EINTR) raise("read", errno);
    done += static_cast<size_t>(std::max<ssize_t>(count, 0));
  }
}

void File::reserve(size_t bytes) {
  const int code = posix_fallocate(descriptor_, 0, static_cast<off_t>(bytes));
  if (code != 0) raise("write", code);
}

void File::sync() {
  if (fsync(descriptor_) != 0) raise("write", errno);
}

bool is_disk_full(const std::exception& error) {
  const auto* failure = dynamic_cast<const std::system_error*>(&error);
  return failure != nullptr && (failure->code().value() == ENOSPC || failure->code().value() == EDQUOT);
}

bool has_no_room(const fs::path& folder) {
  std::error_code ignored;
  constexpr uintmax_t little = 1 << 16;
  return fs::space(folder, ignored).available < little;
}

void raise_disk_full() { throw std::system_error(ENOSPC, std::generic_category()); }

std::string read_file(const fs::path& path, size_t enough) {
  const File file(path, O_RDONLY);
  std::string text;
  std::array<char, 65536> buffer{};
  std::error_code unsized;
  if (const uintmax_t size = fs::file_size(path, unsized); !unsized) text.reserve(std::min<size_t>(size, enough));
  // Read to the end, not to the size: pipes and /proc have none.
  while (text.size() < enough) {
    const ssize_t count = read(file.descriptor(), buffer.data(), buffer.size());
    if (count == 0) return text;
    if (count > 0) {
      text.append(buffer.data(), static_cast<size_t>(count));
    } else if (errno != EINTR) {
      throw std::system_error(errno, std::generic_category(), fmt::format("cannot read {}", printable(path.string())));
    }
  }
  return text;
}

uint32_t file_crc32(const fs::path& path, int64_t offset, int64_t bytes) {
  const File file(path, O_RDONLY);
  std::vector<Bytef> buffer(std::min<int64_t>(bytes, 1 << 20));
  uLong crc = 0;
  for (int64_t done = 0; done < bytes; done += std::ssize(buffer)) {
    const auto count = static_cast<size_t>(std::min(std::ssize(buffer), bytes - done));
    file.read_at(buffer.data(), count, static_cast<size_t>(offset + done));
    crc = crc32_z(crc, buffer.data(), count);
  }
  return static_cast<uint32_t>(crc);
}

fs::path expand_home(const std::string& path) {
  return path.starts_with("~/") ? environment_variable("HOME").value_or("~") + path.substr(1) : path;
}

void write_atomically(const fs::path& path, std::string_view text, Durability durability) {
  const fs::path partial = path.string() + ".partial";
  try {
    File file(partial, O_WRONLY | O_CREAT | O_TRUNC);
    file.write(text.data(), text.size());
    if (durability == Durability::Machine) file.sync();
    fs::rename(partial, path);
  } catch (const std::system_error&) {
    std::error_code ignored;
    fs::remove(partial, ignored);
    throw;
  }
}

void refresh_folder(const fs::path& folder) {
  std::error_code ignored;
  const fs::directory_iterator opened(folder, ignored);
}

ScratchFolder::ScratchFolder(const fs::path& parent) {
  std::string name = fs::absolute(parent) / ".isograd-XXXXXX";
  if (mkdtemp(name.data()) == nullptr)
    throw std::system_error(errno, std::generic_category(),
                            fmt::format("cannot make a folder in {}", printable(parent.string())));
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

FileLock::FileLock(const fs::path& path) : file_(path, O_RDWR | O_CREAT) {
  while (flock(file_.descriptor(), LOCK_EX) != 0) {
    if (errno != EINTR)
      throw std::system_error(errno, std::generic_category(), fmt::format("cannot lock {}", path.string()));
  }
}

}  // namespace isograd
