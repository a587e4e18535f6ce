#include "harness/spec/token_file.hpp"

#include <fcntl.h>

#include <array>
#include <cstring>
#include <map>
#include <mutex>

#include "harness/support/error.hpp"
#include "harness/support/hash.hpp"

namespace isograd {
namespace {

/// The text between `open` and `close` after a key of a .npy header, which is a Python dict.
std::string npy_value(const std::string& header, const char* key, char open, char close) {
  const size_t start = header.find(open, header.find(':', header.find(fmt::format("'{}'", key))));
  if (start == std::string::npos) refuse("its .npy header has no {}; write it with numpy.save", key);
  return header.substr(start + 1, header.find(close, start + 1) - start - 1);
}

}  // namespace

std::shared_ptr<const TokenFile> TokenFile::open(const fs::path& path) {
  static std::mutex mutex;
  static std::map<fs::path, std::shared_ptr<const TokenFile>> known;
  const std::scoped_lock lock(mutex);
  if (!known.contains(path)) known.emplace(path, std::make_shared<TokenFile>(path));
  return known.at(path);
}

TokenFile::TokenFile(const fs::path& path) : file_(path, O_RDONLY) {
  const auto bytes = static_cast<int64_t>(fs::file_size(path));
  const std::string extension = lower(path.extension().string());
  if (read_file(path, 6).starts_with("\x93NUMPY")) {
    read_npy_header(bytes);
  } else if (extension == ".bin") {
    read_bin_header(bytes);
  } else {
    refuse("{}", extension == ".npy"
                     ? "it does not start as a .npy file does; write it with numpy.save"
                     : "it is neither a .npy nor a .bin file of token ids; for plain text, use data=FILE");
  }
  size_ = std::min(size_, most_tokens);
  constexpr int64_t stretch = 1 << 16;
  for (int64_t position = 0; position < size_;) {
    for (const int64_t id : read(position, std::min(stretch, size_ - position))) {
      const auto bits = static_cast<uint64_t>(id);
      identity_ = scramble(identity_ + bits + 1);
      if (bits > largest_) std::tie(largest_, largest_at_) = std::pair(bits, position);
      ++position;
    }
  }
}

void TokenFile::read_npy_header(int64_t bytes) {
  std::string header(std::min<int64_t>(bytes, 4096), '\0');
  file_.read_at(header.data(), header.size(), 0);
  header.resize(4096);
  // After the magic and the version comes the dict's length: two bytes in version 1, and else four.
  const int length_bytes = header[6] == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, &header[8], length_bytes);
  offset_ = 8 + length_bytes + int64_t{length};
  if (offset_ > bytes) refuse("it ends within its header, so it is cut short; write it again");
  header = header.substr(8 + length_bytes, length);
  const std::string dtype = npy_value(header, "descr", '\'', '\'');
  if (!glob_matches("[<|][iu][1248]", dtype))
    refuse(R"(its dtype is {}, but token ids are little-endian integers; use astype("int32"))", quote(dtype));
  is_signed_ = dtype[1] == 'i';
  width_ = dtype[2] - '0';
  double count = 1;
  for (const std::string& size : split(npy_value(header, "shape", '(', ')'), ','))
    count *= trim(size).empty() ? 1 : static_cast<double>(parse_integer(trim(size)).value_or(0));
  size_ = (bytes - offset_) / width_;
  if (count > static_cast<double>(size_))
    refuse("its header counts {} tokens, but it holds {}, so it is cut short; write it again", fixed(count, 0), size_);
  size_ = static_cast<int64_t>(std::max(count, 0.0));
  if (npy_value(header, "fortran_order", ' ', ',') != "False")
    refuse("it is in Fortran order; save numpy.ascontiguousarray of it");
}

void TokenFile::read_bin_header(int64_t bytes) {
  if (bytes % 2 != 0) refuse("it has an odd number of bytes, so it is cut short, or its ids are not uint16");
  size_ = bytes / 2;
  // llm.c and modded-nanogpt start theirs with 256 int32: a magic number, a version and the count.
  constexpr int64_t header_bytes = 1024;
  std::array<int32_t, 3> header{};
  if (bytes >= header_bytes) file_.read_at(header.data(), sizeof header, 0);
  if (header[0] != 20240520) return;
  offset_ = header_bytes;
  size_ = (bytes - offset_) / 2;
  if (header[2] != size_) refuse("its header counts {} tokens, but it holds {}; write it again", header[2], size_);
}

void TokenFile::require_fits(int64_t vocab, int64_t seq_len) const {
  if (size_ <= seq_len) {
    refuse("it has {}, but one row takes {}; use a longer file or a smaller seq_len", count_of(size_, "token"),
           seq_len + 1);
  }
  if (std::cmp_greater_equal(largest_, vocab)) {
    refuse("it has the id {} at position {}, but the model's vocabulary has ids 0 to {}; use the model's own tokenizer",
           static_cast<int64_t>(largest_), largest_at_, vocab - 1);
  }
}

std::vector<int64_t> TokenFile::read(int64_t first, int64_t count) const {
  std::vector<unsigned char> bytes(count * width_);
  file_.read_at(bytes.data(), bytes.size(), static_cast<size_t>(offset_ + first * width_));
  std::vector<int64_t> ids(count);
  for (int64_t i = 0; i < count; ++i) {
    if (is_signed_ && bytes[(i + 1) * width_ - 1] >= 128) ids[i] = -1;
    std::memcpy(&ids[i], &bytes[i * width_], width_);
  }
  return ids;
}

}  // namespace isograd
