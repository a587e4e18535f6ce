#pragma once

#include <memory>
#include <vector>

#include "harness/support/files.hpp"

namespace isograd {

/// Token ids on disk: a NumPy .npy of integers, or nanoGPT's .bin of uint16.
class TokenFile {
 public:
  /// Rows come from this many tokens at a file's start, so that checking and hashing a large one takes no time.
  static constexpr int64_t most_tokens = 1 << 25;

  /// Each is read once in a process. Throws UsageError.
  static std::shared_ptr<const TokenFile> open(const fs::path& path);
  explicit TokenFile(const fs::path& path);

  /// Throws UsageError unless a model can be trained on it.
  void require_fits(int64_t vocab, int64_t seq_len) const;
  int64_t size() const { return size_; }
  std::vector<int64_t> read(int64_t first, int64_t count) const;
  /// A hash of the ids, whatever their format.
  uint64_t identity() const { return identity_; }

 private:
  void read_npy_header(int64_t bytes);
  void read_bin_header(int64_t bytes);

  File file_;
  int64_t offset_ = 0;
  int64_t width_ = 2;
  bool is_signed_ = false;
  int64_t size_ = 0;
  uint64_t identity_ = 0;
  uint64_t largest_ = 0;  ///< A negative id counts as larger than any other.
  int64_t largest_at_ = 0;
};

}  // namespace isograd
