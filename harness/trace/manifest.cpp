#include "harness/trace/manifest.hpp"

#include "harness/support/text.hpp"

namespace isograd::trace {
namespace {

std::string short_name(const fs::path& path) {
  return printable((path.parent_path().filename() / path.filename()).string());
}

template <class T>
T read(const fs::path& path) {
  if (!fs::exists(path)) throw Damaged(cat(short_name(path), " is missing"));
  try {
    return decode<T>(Json::parse(read_file(path)));
  } catch (const Json::exception& error) {
    throw Damaged(cat(short_name(path), " is malformed: ", printable(error.what())));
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

fs::path step_folder(const fs::path& trace, int step) { return trace / cat("step-", step); }

fs::path rank_file(const fs::path& folder, int rank, const char* extension) {
  return folder / cat("rank-", rank, extension);
}

Header read_header(const fs::path& trace) {
  auto header = read<Header>(header_path(trace));
  if (header.format != Header().format || header.version < 1 || header.version > newest_version) {
    throw Damaged(cat("trace.json has format ", quote(header.format), " version ", header.version,
                      ", but this isograd reads \"", Header().format, "\" up to version ", newest_version));
  }
  if (header.config.is_null() == !header.script) throw Damaged(R"(trace.json must have either "case" or "script")");
  return header;
}

Manifest read_manifest(const fs::path& folder, int rank) {
  const fs::path path = rank_file(folder, rank, ".json");
  auto manifest = read<Manifest>(path);
  if (manifest.rank != rank) throw Damaged(cat(short_name(path), " says that it is rank ", manifest.rank));
  for (const Piece& piece : manifest.pieces) {
    if (!fits(piece))
      throw Damaged(cat(short_name(path), " has a piece of ", quote(piece.name), " that lies outside its tensor"));
  }
  return manifest;
}

TimedPass read_timed_pass(const fs::path& trace, int rank) { return read<TimedPass>(timed_path(trace, rank)); }

}  // namespace isograd::trace
