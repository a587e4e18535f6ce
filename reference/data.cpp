#include "reference/data.hpp"

#include <fcntl.h>

#include "harness/spec/token_file.hpp"
#include "harness/support/hash.hpp"

namespace isograd::reference {

at::Tensor indices_of(const std::vector<Range>& ranges) {
  std::vector<at::Tensor> parts;
  for (const Range& range : ranges) parts.push_back(at::arange(range.begin, range.end));
  return at::cat(parts);
}

Dataset::Dataset(const Workload& workload) : workload_(workload) {
  if (workload.text_file.empty()) return;
  text_.emplace(workload.text_file, O_RDONLY);
  text_size_ = static_cast<int64_t>(fs::file_size(workload.text_file));
}

int64_t Dataset::row_length(int64_t sample) const {
  const int64_t shortest = (workload_.seq_len + 3) / 4;
  return shortest + RandomStream(workload_.seed, "data/length").below(sample, workload_.seq_len - shortest + 1);
}

/// From two tokens to half a row each, so that documents cross every cut of a row.
std::vector<Range> Dataset::documents(int64_t sample) const {
  const int64_t seq_len = workload_.seq_len;
  if (!workload_.packing) return {{0, seq_len}};
  const RandomStream lengths(workload_.seed, "data/documents");
  std::vector<Range> documents;
  for (int64_t begin = 0; begin < seq_len; begin = documents.back().end)
    documents.push_back(
        {begin, std::min(seq_len,
                         begin + 2 + lengths.below(sample * seq_len + begin, std::max<int64_t>(seq_len / 2 - 1, 1)))});
  return documents;
}

std::vector<Range> Dataset::counted(int64_t sample) const {
  std::vector<Range> spans = documents(sample);
  for (Range& span : spans) {
    if (span.end < workload_.seq_len) --span.end;
    span = span.overlap({0, row_length(sample)});
  }
  return spans;
}

/// Each token has one successor, which follows it four times in five: a rule that every model can learn.
std::vector<int64_t> Dataset::synthetic_row(int64_t sample) const {
  const RandomStream successor(workload_.seed, "data/successor");
  const RandomStream noise(workload_.seed, "data/noise");
  const RandomStream strays(workload_.seed, "data/strays");
  std::vector<int64_t> tokens(workload_.seq_len + 1);
  for (int64_t i = 0; i < std::ssize(tokens); ++i) {
    const int64_t index = sample * std::ssize(tokens) + i;
    const bool follows = i > 0 && strays.uniform(index) < 0.8F;
    tokens[i] =
        follows ? successor.below(tokens[i - 1], workload_.model.vocab) : noise.below(index, workload_.model.vocab);
  }
  return tokens;
}

std::vector<int64_t> Dataset::row(int64_t sample) const {
  const auto start = [&](int64_t size) {
    return RandomStream(workload_.seed, "data/start").below(sample, size - workload_.seq_len);
  };
  if (const auto& file = workload_.token_file) return file->read(start(file->size()), workload_.seq_len + 1);
  if (!text_) return synthetic_row(sample);
  std::vector<unsigned char> bytes(workload_.seq_len + 1);
  text_->read_at(bytes.data(), bytes.size(), static_cast<size_t>(start(text_size_)));
  return {bytes.begin(), bytes.end()};
}

Batch Dataset::rows(int step, Range rows) const {
  const int64_t seq_len = workload_.seq_len;
  const auto blank = [&] { return at::full({rows.size(), seq_len}, ignored_target, at::kLong); };
  Batch batch{blank(), blank(), blank(), blank()};
  for (int64_t row = 0; row < rows.size(); ++row) {
    const auto at = [&](const at::Tensor& all, int64_t position) {
      return all.data_ptr<int64_t>() + row * seq_len + position;
    };
    const int64_t sample = step * workload_.batch + rows.begin + row;
    const std::vector<int64_t> tokens = this->row(sample);
    std::copy_n(tokens.begin(), seq_len, at(batch.inputs, 0));
    for (const Range& span : counted(sample))
      std::copy_n(tokens.begin() + span.begin + 1, span.size(), at(batch.targets, span.begin));
    for (const Range& document : documents(sample)) {
      std::iota(at(batch.positions, document.begin), at(batch.positions, document.end), 0);
      std::fill_n(at(batch.starts, document.begin), document.size(), document.begin);
    }
  }
  return batch;
}

int64_t Dataset::loss_tokens(int step, Range rows) const {
  int64_t count = 0;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (const Range& span : counted(step * workload_.batch + row)) count += span.size();
  }
  return count;
}

}  // namespace isograd::reference
