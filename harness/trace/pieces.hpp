#pragma once

#include <functional>

#include "harness/trace/manifest.hpp"
#include "harness/trace/safetensors.hpp"

// Tensors in pieces: one folder, with a manifest and a safetensors file for each rank. A step of a trace is such a
// folder, and so is a checkpoint.

namespace isograd::trace {

/// The ranges of the flattened whole tensor that a region covers, in the order of the region's own values.
std::vector<Range> runs_of(const Region& region, const Shape& shape);
/// Where these positions among a region's own values lie in the flattened tensor.
at::Tensor places_of(const at::Tensor& positions, const Region& region, const Shape& shape);
/// The values of `whole`, which is contiguous, in that region.
at::Tensor extract(const at::Tensor& whole, const Region& region);
/// The same, where `values` are only the flattened tensor's from element `first` on, and hold the region.
at::Tensor extract(const at::Tensor& values, const Region& region, const Shape& shape, int64_t first);
/// The part of a region that lies in a span of the flattened tensor.
Region clip(const Region& region, const Shape& shape, Range span);
/// zlib's CRC-32 of their bytes. It goes on from `earlier`.
uint32_t digest(const at::Tensor& values, uint32_t earlier = 0);

class Sketcher;

/// How much of a piece is written.
enum class Form { Values, Digest, Sketch };

struct PieceValues {
  Piece piece;
  at::Tensor values;
  Form form;
};

/// Writes the values, and returns the list for the rank's manifest. `seed` is the sketches'.
std::vector<Piece> write_pieces(const fs::path& folder, int rank, const std::vector<PieceValues>& pieces,
                                uint64_t seed = 0);
void write_manifest(const fs::path& folder, const Manifest& manifest);

/// One region of one tensor, with every rank that holds it.
struct Part {
  struct Holder {
    int rank;
    std::optional<uint32_t> crc32;  ///< Empty if the rank wrote the values.
    std::optional<Sketched> sketched;
    int step = 0;  ///< Whose file has its values.
    std::optional<Scaled> scaled = {};
    std::optional<Json> summary = {};
  };

  /// Of its first holder that has a sketch. Throws Damaged if none has.
  const Holder& sketcher() const;
  Sketched sketched() const { return sketcher().sketched.value_or(Sketched{}); }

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

  /// Throws unless the pieces cover the tensor, have this shape and dtype, and are written at least in this form.
  void require_whole(const std::string& key, const Shape& shape, at::ScalarType dtype, Form form = Form::Values) const;
  at::ScalarType dtype(const std::string& key) const;
  /// Of the part's first holder, or of those of its values that a clipped region has.
  at::Tensor values(const std::string& key, const Part& part, const Region& clipped) const;
  /// Of a holder that wrote them.
  at::Tensor values(const std::string& key, const Part::Holder& holder) const;
  uint32_t digest_of(const std::string& key, const Part::Holder& holder) const;
  /// A span of the flattened tensor. Zero where no piece is. Scaled pieces are of these gradients, or of its own.
  at::Tensor read(const std::string& key, Range span, const PieceReader* gradients = nullptr) const;
  /// An array that a holder wrote beside its summary, as "LABEL/NAME".
  at::Tensor beside(const char* label, const std::string& key, const Part::Holder& holder) const;
  at::Tensor assemble(const std::string& key) const;
  /// Writes what a part has of them into the flattened tensor's elements from `first` on.
  void paint(const at::Tensor& elements, int64_t first, const std::string& key, const Part& part) const;
  /// In fp64, whether the part is whole or sketched.
  double squares(const std::string& key, const Part& part) const;

  /// False also if there is no such tensor.
  bool is_sketched(const std::string& key) const;
  at::Tensor sketch(const std::string& key, const Part& part) const;
  /// The whole matrix's, in fp64.
  at::Tensor sample(const std::string& key, const Sketcher& sketcher) const;

 private:
  void index(const fs::path& folder, const Manifest& manifest, const Piece& piece);
  const SafetensorsFile& file_of(const Part::Holder& holder) const;
  at::Tensor read_scaled(const std::string& key, Range span, const PieceReader& gradients) const;
  void require_form(const std::string& key, const Part& part, at::ScalarType dtype, Form form) const;

  std::vector<Manifest> manifests_;
  std::map<std::pair<int, int>, SafetensorsFile> files_;  ///< By rank and step.
  std::map<std::string, Entry> entries_;
};

}  // namespace isograd::trace
