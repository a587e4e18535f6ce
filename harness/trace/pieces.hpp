#pragma once

#include <functional>

#include "harness/trace/manifest.hpp"
#include "harness/trace/safetensors.hpp"

// Tensors in pieces: one folder, with a manifest and a safetensors file for each rank. A step of a trace is such a
// folder, and so is a checkpoint.

namespace isograd::trace {

/// The ranges of the flattened whole tensor that a region covers, in the order of the region's own values.
std::vector<Range> runs_of(const Region& region, const Shape& shape);
/// The values of `whole`, which is contiguous, in that region.
at::Tensor extract(const at::Tensor& whole, const Region& region);
uint32_t digest(const at::Tensor& values);

struct PieceValues {
  Piece piece;
  at::Tensor values;
  bool digest_only;
};

/// Writes the values, and returns the list for the rank's manifest.
std::vector<Piece> write_pieces(const fs::path& folder, int rank, const std::vector<PieceValues>& pieces);
void write_manifest(const fs::path& folder, const Manifest& manifest);

/// One region of one tensor, with every rank that holds it.
struct Part {
  struct Holder {
    int rank;
    std::optional<uint32_t> crc32;  ///< Empty if the rank wrote the values.
  };

  Region region;
  std::vector<Holder> holders;
};

/// Two ranks give one name to tensors of different shapes.
class ShapesDiffer : public Damaged {
 public:
  using Damaged::Damaged;
};

/// Reads a folder's manifests, and then tensors one at a time. Throws Damaged.
class PieceReader {
 public:
  struct Entry {
    Shape shape;
    std::vector<Part> parts;
  };

  PieceReader(const fs::path& folder, int ranks);

  const std::vector<Manifest>& manifests() const { return manifests_; }
  /// By Piece::key().
  const std::map<std::string, Entry>& entries() const { return entries_; }

  /// Throws unless the pieces with values cover the tensor, and have this shape and dtype.
  void require_whole(const std::string& key, const Shape& shape, at::ScalarType dtype) const;
  at::ScalarType dtype(const std::string& key) const;
  /// The first holder's.
  at::Tensor values(const std::string& key, const Part& part) const;
  /// Of a holder that wrote them.
  at::Tensor values(const std::string& key, const Part::Holder& holder) const;
  uint32_t digest_of(const std::string& key, const Part::Holder& holder) const;
  /// Zero where no piece is.
  at::Tensor assemble(const std::string& key) const;
  /// Writes one part into the whole tensor.
  void paint(const at::Tensor& whole, const std::string& key, const Part& part) const;

 private:
  void index(const Manifest& manifest, const Piece& piece);

  std::vector<Manifest> manifests_;
  std::map<int, SafetensorsFile> files_;
  std::map<std::string, Entry> entries_;
};

}  // namespace isograd::trace
