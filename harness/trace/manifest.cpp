#include "harness/trace/manifest.hpp"

#include "harness/support/text.hpp"

namespace isograd::trace {
namespace {

std::string short_name(const fs::path& path) {
  return printable((path.parent_path().filename() / path.filename()).string());
}

template <class T>
T read(const fs::path& path) {
  if (!fs::exists(path)) throw Damaged("{} is missing", short_name(path));
  const std::string text = read_file(path);
  try {
    return decode<T>(parse_json(text));
  } catch (const std::exception& error) {
    throw Damaged("{} is malformed: {}", short_name(path), printable(error.what()));
  }
}

bool fits(const Piece& piece) {
  const Region& region = piece.region;
  if (region.offset.size() != piece.shape.size() || region.extent.size() != piece.shape.size()) return false;
  double size = 1;
  for (size_t dim = 0; dim < piece.shape.size(); ++dim) {
    if (region.offset[dim] < 0 || region.extent[dim] < 0 || piece.shape[dim] < 0) return false;
    if (region.extent[dim] > piece.shape[dim] - region.offset[dim]) return false;
    size *= static_cast<double>(std::max<int64_t>(piece.shape[dim], 1));
  }
  return size < 1e15 && 0 <= region.range.begin && region.range.begin <= region.range.end &&
         region.range.end <= elements(region.extent);
}

}  // namespace

fs::path step_folder(const fs::path& trace, int step) { return trace / fmt::format("step-{}", step); }

fs::path rank_file(const fs::path& folder, int rank, const char* extension) {
  return folder / fmt::format("rank-{}{}", rank, extension);
}

void require_no_more(const fs::path& folder, const std::string& noun, int count) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().stem();
    if (name.starts_with(noun + '-') && parse_integer(name.substr(noun.size() + 1)) >= count)
      throw Damaged("there is {}, but by trace.json the last {} is {}", short_name(entry), noun, count - 1);
  }
}

Header read_header(const fs::path& trace) {
  auto header = read<Header>(header_path(trace));
  if (header.format != Header().format || header.version < 1 || header.version > newest_version) {
    throw Damaged(R"(trace.json has format {} version {}, but this isograd reads "{}" up to version {})",
                  quote(header.format), header.version, Header().format, newest_version);
  }
  if (header.config.is_null() == !header.script) throw Damaged(R"(trace.json must have either "case" or "script")");
  return header;
}

Manifest read_manifest(const fs::path& folder, int rank) {
  const fs::path path = rank_file(folder, rank, ".json");
  auto manifest = read<Manifest>(path);
  if (manifest.rank != rank) throw Damaged("{} says that it is rank {}", short_name(path), manifest.rank);
  for (const Piece& piece : manifest.pieces) {
    if (!fits(piece))
      throw Damaged("{} has a piece of {} that lies outside its tensor", short_name(path), quote(piece.name));
  }
  return manifest;
}

TimedPass read_timed_pass(const fs::path& trace, int rank) { return read<TimedPass>(timed_path(trace, rank)); }

}  // namespace isograd::trace
