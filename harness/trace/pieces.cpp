#include "harness/trace/pieces.hpp"

#include <zlib.h>

#include <cstring>

#include "harness/support/text.hpp"

namespace isograd::trace {
namespace {

std::byte* element(const at::Tensor& tensor, int64_t index) {
  return static_cast<std::byte*>(tensor.data_ptr()) + index * tensor.element_size();
}

const Part::Holder* first_with_values(const Part& part) {
  const auto found = std::ranges::find_if(part.holders, [](const Part::Holder& holder) { return !holder.crc32; });
  return found == part.holders.end() ? nullptr : &*found;
}

}  // namespace

std::vector<Range> runs_of(const Region& region, const Shape& shape) {
  if (shape.empty()) return {region.range};
  std::vector<Range> runs;
  const int64_t width = region.extent.back();
  for (int64_t position = region.range.begin; position < region.range.end;) {
    int64_t start = 0;
    int64_t stride = 1;
    int64_t rest = position;
    for (size_t dim = shape.size(); dim-- > 0; stride *= shape[dim]) {
      start += (region.offset[dim] + rest % region.extent[dim]) * stride;
      rest /= region.extent[dim];
    }
    const int64_t length = std::min(width - position % width, region.range.end - position);
    if (!runs.empty() && runs.back().end == start) {
      runs.back().end += length;
    } else {
      runs.push_back({start, start + length});
    }
    position += length;
  }
  return runs;
}

at::Tensor extract(const at::Tensor& whole, const Region& region) {
  at::Tensor values = at::empty({region.range.size()}, whole.options());
  int64_t position = 0;
  for (const Range& run : runs_of(region, whole.sizes().vec())) {
    std::memcpy(element(values, position), element(whole, run.begin), run.size() * whole.element_size());
    position += run.size();
  }
  return values;
}

uint32_t digest(const at::Tensor& values) {
  const at::Tensor host = values.cpu().contiguous();
  return static_cast<uint32_t>(crc32_z(0, static_cast<const Bytef*>(host.data_ptr()), host.nbytes()));
}

std::vector<Piece> write_pieces(const fs::path& folder, int rank, const std::vector<PieceValues>& pieces) {
  std::vector<Piece> listed;
  NamedTensors tensors;
  for (const auto& [piece, values, digest_only] : pieces) {
    listed.push_back(piece);
    if (digest_only) {
      listed.back().crc32 = digest(values);
    } else {
      tensors.emplace_back(piece.key(), values);
    }
  }
  fs::create_directories(folder);
  if (!tensors.empty()) write_safetensors(rank_file(folder, rank, ".safetensors"), tensors);
  return listed;
}

void write_manifest(const fs::path& folder, const Manifest& manifest) {
  write_json(rank_file(folder, manifest.rank, ".json"), encode(manifest));
}

PieceReader::PieceReader(const fs::path& folder, int ranks) {
  for (int rank = 0; rank < ranks; ++rank) {
    const Manifest& manifest = manifests_.emplace_back(read_manifest(folder, rank));
    for (const Piece& piece : manifest.pieces) {
      if (!piece.crc32) files_.try_emplace(rank, rank_file(folder, rank, ".safetensors"));
      index(manifest, piece);
    }
  }
}

void PieceReader::index(const Manifest& manifest, const Piece& piece) {
  const auto damaged = [&](const auto&... what) {
    return Damaged(cat("rank ", manifest.rank, "'s ", printable(piece.key()), what...));
  };
  Entry& entry = entries_.try_emplace(piece.key(), Entry{piece.shape, {}}).first->second;
  if (entry.shape != piece.shape) throw ShapesDiffer(damaged(" has another shape than an earlier rank's").what());
  if (!piece.crc32) {
    const SafetensorsFile::Entry* stored = files_.at(manifest.rank).find(piece.key());
    if (stored == nullptr) throw damaged(" is in its manifest, but not in its safetensors file");
    if (elements(stored->shape) != piece.region.range.size()) {
      throw damaged(" has ", elements(stored->shape), " values for a range of ", piece.region.range.size());
    }
  }
  auto part = std::ranges::find(entry.parts, piece.region, &Part::region);
  if (part == entry.parts.end()) part = entry.parts.insert(part, {piece.region, {}});
  part->holders.push_back({manifest.rank, piece.crc32});
}

void PieceReader::require_whole(const std::string& key, const Shape& shape, at::ScalarType dtype) const {
  const auto entry = entries_.find(key);
  if (entry == entries_.end()) throw Damaged(cat("no rank has ", key));
  if (entry->second.shape != shape) {
    throw Damaged(cat(key, " has the shape [", join(entry->second.shape), "], not [", join(shape), "]"));
  }
  std::vector<Range> runs;
  for (const Part& part : entry->second.parts) {
    if (first_with_values(part) == nullptr)
      throw Damaged(cat("a part of ", key, " has digests, but no rank wrote its values"));
    for (const Part::Holder& holder : part.holders) {
      const at::ScalarType stored = holder.crc32 ? dtype : files_.at(holder.rank).find(key)->dtype;
      if (stored != dtype) throw Damaged(cat("rank ", holder.rank, "'s ", key, " is ", stored, ", not ", dtype));
    }
    std::ranges::copy(runs_of(part.region, shape), std::back_inserter(runs));
  }
  std::ranges::sort(runs, {}, &Range::begin);
  int64_t covered = 0;
  int64_t reached = 0;
  for (const Range& run : runs) {
    covered += run.overlap({reached, elements(shape)}).size();
    reached = std::max(reached, run.end);
  }
  if (covered < elements(shape))
    throw Damaged(cat("the pieces of ", key, " cover ", covered, " of its ", elements(shape), " elements"));
}

at::Tensor PieceReader::values(const std::string& key, const Part& part) const {
  const Part::Holder* holder = first_with_values(part);
  if (holder == nullptr) throw Damaged(cat("no rank wrote the values of a part of ", key));
  const Part::Holder& first = part.holders.front();
  // Copies may differ, and any rank may be the one that wrote the first holder's.
  for (const Part::Holder& other : part.holders) {
    if (first.crc32 && !other.crc32 && &other != holder && digest_of(key, other) == *first.crc32) holder = &other;
  }
  return values(key, *holder);
}

at::Tensor PieceReader::values(const std::string& key, const Part::Holder& holder) const {
  return files_.at(holder.rank).read(key).flatten();
}

uint32_t PieceReader::digest_of(const std::string& key, const Part::Holder& holder) const {
  return holder.crc32 ? *holder.crc32 : digest(files_.at(holder.rank).read(key));
}

at::ScalarType PieceReader::dtype(const std::string& key) const {
  const Part::Holder* holder = first_with_values(entries_.at(key).parts.front());
  if (holder == nullptr) throw Damaged(cat("no rank wrote the values of a part of ", key));
  return files_.at(holder->rank).find(key)->dtype;
}

at::Tensor PieceReader::assemble(const std::string& key) const {
  const Entry& entry = entries_.at(key);
  at::Tensor whole = at::zeros(entry.shape, dtype(key));
  for (const Part& part : entry.parts) paint(whole, key, part);
  return whole;
}

void PieceReader::paint(const at::Tensor& whole, const std::string& key, const Part& part) const {
  const at::Tensor source = values(key, part).to(whole.scalar_type());
  int64_t position = 0;
  for (const Range& run : runs_of(part.region, whole.sizes().vec())) {
    std::memcpy(element(whole, run.begin), element(source, position), run.size() * whole.element_size());
    position += run.size();
  }
}

}  // namespace isograd::trace
