#include "harness/trace/pieces.hpp"

#include <zlib.h>

#include <cstring>
#include <ranges>
#include <span>

#include "harness/support/slices.hpp"
#include "harness/support/text.hpp"
#include "harness/trace/sketch.hpp"

namespace isograd::trace {
namespace {

std::byte* element(const at::Tensor& tensor, int64_t index) {
  return static_cast<std::byte*>(tensor.data_ptr()) + index * tensor.element_size();
}

const Part::Holder* first_with_values(const Part& part) {
  const auto found = std::ranges::find_if(part.holders, [](const Part::Holder& holder) { return !holder.crc32; });
  return found == part.holders.end() ? nullptr : &*found;
}

/// Where a position among a region's own values lies in the flattened tensor. Later positions lie later.
int64_t place_of(int64_t position, const Region& region, const Shape& shape) {
  int64_t place = 0;
  int64_t stride = 1;
  for (size_t dim = shape.size(); dim-- > 0; stride *= shape[dim]) {
    place += (region.offset[dim] + position % region.extent[dim]) * stride;
    position /= region.extent[dim];
  }
  return place;
}

/// "sketch/NAME" for "gradient/NAME".
std::string key_as(const char* kind, const std::string& key) { return kind + key.substr(key.find('/')); }

}  // namespace

std::vector<Range> runs_of(const Region& region, const Shape& shape) {
  if (region.range.size() == 0) return {};
  const int64_t first = place_of(region.range.begin, region, shape);
  if (place_of(region.range.end - 1, region, shape) - first < region.range.size())
    return {{first, first + region.range.size()}};
  std::vector<Range> runs;
  const int64_t width = region.extent.back();
  for (int64_t position = region.range.begin; position < region.range.end;) {
    const int64_t start = place_of(position, region, shape);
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

Region clip(const Region& region, const Shape& shape, Range span) {
  const auto positions = std::views::iota(region.range.begin, region.range.end);
  const auto first_from = [&](int64_t place) {
    const auto is_before = [&](int64_t position) { return place_of(position, region, shape) < place; };
    return region.range.begin +
           static_cast<int64_t>(std::ranges::partition_point(positions, is_before) - positions.begin());
  };
  return {region.offset, region.extent, {first_from(span.begin), first_from(span.end)}};
}

at::Tensor places_of(const at::Tensor& positions, const Region& region, const Shape& shape) {
  at::Tensor places = positions.to(at::kLong).clone();
  for (int64_t& place : std::span(places.data_ptr<int64_t>(), places.numel())) {
    if (place < 0 || place >= region.range.size()) throw Damaged("a place lies outside its piece");
    place = place_of(region.range.begin + place, region, shape);
  }
  return places;
}

at::Tensor extract(const at::Tensor& whole, const Region& region) {
  return extract(whole, region, whole.sizes().vec(), 0);
}

at::Tensor extract(const at::Tensor& values, const Region& region, const Shape& shape, int64_t first) {
  at::Tensor own = at::empty({region.range.size()}, values.options());
  int64_t position = 0;
  for (const Range& run : runs_of(region, shape)) {
    std::memcpy(element(own, position), element(values, run.begin - first), run.size() * values.element_size());
    position += run.size();
  }
  return own;
}

uint32_t digest(const at::Tensor& values, uint32_t earlier) {
  uLong crc = earlier;
  for (const Range& slice : parts_of({0, values.numel()}, 1 << 24)) {
    const at::Tensor host = values.reshape({-1}).narrow(0, slice.begin, slice.size()).cpu().contiguous();
    crc = crc32_z(crc, static_cast<const Bytef*>(host.data_ptr()), host.nbytes());
  }
  return static_cast<uint32_t>(crc);
}

const Part::Holder& Part::sketcher() const {
  const auto found = std::ranges::find_if(holders, [](const Holder& holder) { return holder.sketched.has_value(); });
  if (found == holders.end()) throw Damaged("a sketched gradient has a part of which no rank wrote a sketch");
  return *found;
}

std::vector<Piece> write_pieces(const fs::path& folder, int rank, const std::vector<PieceValues>& pieces,
                                uint64_t seed) {
  std::vector<Piece> listed;
  NamedTensors tensors;
  for (const auto& [piece, values, form] : pieces) {
    listed.push_back(piece);
    if (form == Form::Values) {
      tensors.emplace_back(piece.key(), values);
      continue;
    }
    listed.back().crc32 = digest(values);
    if (form == Form::Digest) continue;
    const Sketcher sketcher(seed, piece.name, piece.shape);
    listed.back().sketched = {sum_of_squares(values), at::linalg_vector_norm(values.to(at::kFloat)).item<double>()};
    tensors.emplace_back("sketch/" + piece.name, sketcher.sketch(values, piece.region).cpu());
    tensors.emplace_back("sample/" + piece.name,
                         values.index_select(0, sketcher.sample(piece.region).offsets.to(values.device())).cpu());
  }
  fs::create_directories(folder);
  if (!tensors.empty()) write_safetensors(rank_file(folder, rank, ".safetensors"), tensors);
  return listed;
}

void write_manifest(const fs::path& folder, const Manifest& manifest) {
  write_json(rank_file(folder, manifest.rank, ".json"), encode(manifest));
}

PieceReader::PieceReader(const fs::path& folder, int ranks) {
  require_no_more(folder, "rank", ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    const Manifest& manifest = manifests_.emplace_back(read_manifest(folder, rank));
    for (const Piece& piece : manifest.pieces) index(folder, manifest, piece);
  }
}

const SafetensorsFile& PieceReader::file_of(const Part::Holder& holder) const {
  const auto file = files_.find({holder.rank, holder.step});
  if (file == files_.end()) throw Damaged("rank {} has no safetensors file", holder.rank);
  return file->second;
}

void PieceReader::index(const fs::path& folder, const Manifest& manifest, const Piece& piece) {
  const Part::Holder holder{manifest.rank,  piece.summary ? 0 : piece.crc32,
                            piece.sketched, piece.written_at.value_or(manifest.step),
                            piece.scaled,   piece.summary};
  const fs::path file = rank_file(piece.written_at ? step_folder(folder.parent_path(), holder.step) : folder,
                                  holder.rank, ".safetensors");
  if (!holder.crc32 || piece.sketched || (piece.summary && fs::exists(file)))
    files_.try_emplace({holder.rank, holder.step}, file);
  const auto damaged = [&](const std::string& what) {
    return Damaged("rank {}'s {}{}", manifest.rank, printable(piece.key()), what);
  };
  Entry& entry = entries_.try_emplace(piece.key(), Entry{piece.shape, {}}).first->second;
  if (entry.shape != piece.shape) throw ShapesDiffer("{}", damaged(" has another shape than an earlier rank's").what());
  if (piece.sketched && (!piece.crc32 || piece.kind != gradient_kind || piece.shape.size() != 2))
    throw damaged(" is sketched, which only a matrix's gradient with a crc32 can be");
  if (piece.scaled && (!piece.crc32 || piece.kind == gradient_kind))
    throw damaged(" is scaled, which only a clipped gradient with a crc32 can be");
  if (!holder.crc32) {
    const SafetensorsFile::Entry* stored = file_of(holder).find(piece.key());
    if (stored == nullptr) throw damaged(" is in its manifest, but not in its safetensors file");
    if (elements(stored->shape) != piece.region.range.size()) {
      throw damaged(
          fmt::format(" has {} values for a range of {}", elements(stored->shape), piece.region.range.size()));
    }
  }
  auto part = std::ranges::find(entry.parts, piece.region, &Part::region);
  if (part == entry.parts.end()) part = entry.parts.insert(part, {piece.region, {}});
  part->holders.push_back(holder);
}

void PieceReader::require_form(const std::string& key, const Part& part, at::ScalarType dtype, Form form) const {
  if (form == Form::Values && first_with_values(part) == nullptr)
    throw Damaged("a part of {} has digests, but no rank wrote its values", key);
  for (const Part::Holder& holder : part.holders) {
    const at::ScalarType stored = holder.crc32 ? dtype : file_of(holder).find(key)->dtype;
    if (stored != dtype)
      throw Damaged("rank {}'s {} is {}, not {}", holder.rank, key, at::toString(stored), at::toString(dtype));
  }
  if (form != Form::Sketch) return;
  const SafetensorsFile& file = file_of(part.sketcher());
  const SafetensorsFile::Entry* sketch = file.find(key_as("sketch", key));
  const SafetensorsFile::Entry* sample = file.find(key_as("sample", key));
  if (sketch == nullptr || sketch->dtype != at::kDouble || sketch->shape != Shape{sketch_size, sketch_size} ||
      sample == nullptr || sample->dtype != dtype) {
    throw Damaged("rank {}'s {} needs a sketch in F64 of [{}, {}], and a sample in {}", part.sketcher().rank, key,
                  sketch_size, sketch_size, at::toString(dtype));
  }
}

void PieceReader::require_whole(const std::string& key, const Shape& shape, at::ScalarType dtype, Form form) const {
  const auto entry = entries_.find(key);
  if (entry == entries_.end()) throw Damaged("no rank has {}", key);
  if (entry->second.shape != shape) {
    throw Damaged("{} has the shape [{}], not [{}]", key, join(entry->second.shape), join(shape));
  }
  std::vector<Range> runs;
  for (const Part& part : entry->second.parts) {
    require_form(key, part, dtype, form);
    append(runs, runs_of(part.region, shape));
  }
  std::ranges::sort(runs, {}, &Range::begin);
  int64_t covered = 0;
  int64_t reached = 0;
  for (const Range& run : runs) {
    if (form == Form::Sketch && run.begin < reached)
      throw Damaged("the pieces of {} overlap, so their sketches do not add up", key);
    covered += run.overlap({reached, elements(shape)}).size();
    reached = std::max(reached, run.end);
  }
  if (covered < elements(shape))
    throw Damaged("the pieces of {} cover {} of its {} elements", key, covered, elements(shape));
}

at::Tensor PieceReader::values(const std::string& key, const Part& part, const Region& clipped) const {
  const Part::Holder* holder = first_with_values(part);
  if (holder == nullptr) throw Damaged("no rank wrote the values of a part of {}", key);
  const Part::Holder& first = part.holders.front();
  // Copies may differ, and any rank may be the one that wrote the first holder's.
  for (const Part::Holder& other : part.holders) {
    if (first.crc32 && !other.crc32 && &other != holder && digest_of(key, other) == *first.crc32) holder = &other;
  }
  const int64_t start = clipped.range.begin - part.region.range.begin;
  return file_of(*holder).read(key, {start, start + clipped.range.size()});
}

at::Tensor PieceReader::values(const std::string& key, const Part::Holder& holder) const {
  return file_of(holder).read(key).flatten();
}

uint32_t PieceReader::digest_of(const std::string& key, const Part::Holder& holder) const {
  return holder.crc32 ? *holder.crc32 : file_of(holder).digest(key);
}

at::ScalarType PieceReader::dtype(const std::string& key) const {
  if (entries_.at(key).parts.front().holders.front().scaled) return dtype(key_as(gradient_kind, key));
  const Part::Holder* holder = first_with_values(entries_.at(key).parts.front());
  if (holder == nullptr) throw Damaged("no rank wrote the values of a part of {}", key);
  return file_of(*holder).find(key)->dtype;
}

at::Tensor PieceReader::read_scaled(const std::string& key, Range span, const PieceReader& gradients) const {
  const auto& [shape, parts] = entries_.at(key);
  const std::string source = key_as(gradient_kind, key);
  if (!gradients.entries_.contains(source)) throw Damaged("{} is scaled, but there is no {}", key, source);
  const at::Tensor gradient = gradients.read(source, span);
  at::Tensor all = at::zeros_like(gradient);
  for (const Part& part : parts) {
    const std::optional<Scaled>& scaled = part.holders.front().scaled;
    if (!scaled) {
      paint(all, span.begin, key, part);
      continue;
    }
    const at::Tensor values = gradient * scaled->factor;
    if (const std::optional<double> limit = scaled->limit) values.clamp_(-*limit, *limit);
    for (const Range& run : runs_of(clip(part.region, shape, span), shape)) {
      const int64_t start = run.begin - span.begin;
      std::memcpy(element(all, start), element(values, start), run.size() * all.element_size());
    }
  }
  return all;
}

at::Tensor PieceReader::beside(const char* label, const std::string& key, const Part::Holder& holder) const {
  const std::string name = key_as(label, key);
  if (file_of(holder).find(name) == nullptr) throw Damaged("rank {} did not write {}", holder.rank, printable(name));
  return file_of(holder).read(name).flatten();
}

at::Tensor PieceReader::read(const std::string& key, Range span, const PieceReader* gradients) const {
  const auto& [shape, parts] = entries_.at(key);
  if (std::ranges::any_of(parts, [](const Part& part) { return part.holders.front().scaled.has_value(); }))
    return read_scaled(key, span, gradients != nullptr ? *gradients : *this);
  // Of parts that overlap, the last counts.
  const Region inside = clip(parts.back().region, shape, span);
  if (inside.range.size() == span.size()) return values(key, parts.back(), inside).to(dtype(key));
  at::Tensor all = at::zeros({span.size()}, dtype(key));
  for (const Part& part : parts) paint(all, span.begin, key, part);
  return all;
}

at::Tensor PieceReader::assemble(const std::string& key) const {
  const Shape& shape = entries_.at(key).shape;
  return read(key, {0, elements(shape)}).view(shape);
}

void PieceReader::paint(const at::Tensor& elements, int64_t first, const std::string& key, const Part& part) const {
  const Shape& shape = entries_.at(key).shape;
  const Region inside = clip(part.region, shape, {first, first + elements.numel()});
  if (inside.range.size() == 0) return;
  const at::Tensor source = values(key, part, inside).to(elements.scalar_type());
  int64_t position = 0;
  for (const Range& run : runs_of(inside, shape)) {
    std::memcpy(element(elements, run.begin - first), element(source, position), run.size() * elements.element_size());
    position += run.size();
  }
}

double PieceReader::squares(const std::string& key, const Part& part) const {
  if (is_sketched(key)) return part.sketched().squares;
  double sum = 0;
  for (const Range& slice : slices_of(part.region.range))
    sum += sum_of_squares(values(key, part, {part.region.offset, part.region.extent, slice}));
  return sum;
}

bool PieceReader::is_sketched(const std::string& key) const {
  const auto has_sketch = [](const Part::Holder& holder) { return holder.sketched.has_value(); };
  return entries_.contains(key) && std::ranges::any_of(entries_.at(key).parts.front().holders, has_sketch);
}

at::Tensor PieceReader::sketch(const std::string& key, const Part& part) const {
  return file_of(part.sketcher()).read(key_as("sketch", key));
}

at::Tensor PieceReader::sample(const std::string& key, const Sketcher& sketcher) const {
  const auto& [shape, parts] = entries_.at(key);
  at::Tensor all = at::empty({round_up(elements(shape), sample_stride) / sample_stride}, at::kDouble);
  for (const Part& part : parts) {
    const at::Tensor stretches = sketcher.sample(part.region).stretches;
    const at::Tensor own = file_of(part.sketcher()).read(key_as("sample", key)).flatten();
    if (own.numel() != stretches.numel()) {
      throw Damaged("rank {}'s sample of {} has {} values, not {}", part.sketcher().rank, key, own.numel(),
                    stretches.numel());
    }
    all.index_copy_(0, stretches, own.to(at::kDouble));
  }
  return all;
}

}  // namespace isograd::trace
