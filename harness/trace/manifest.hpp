#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "harness/support/fields.hpp"

// The JSON half of the trace format, which docs/trace.md describes.

namespace isograd::trace {

/// Version 2 may have pieces in other forms than values. A trace with none is written as version 1.
constexpr int newest_version = 2;

/// A trace that is incomplete or malformed.
class Damaged : public std::runtime_error {
 public:
  template <class... Values>
  explicit Damaged(fmt::format_string<Values...> message, Values&&... values)
      : std::runtime_error(fmt::format(message, std::forward<Values>(values)...)) {}
};

/// trace.json.
struct Header {
  std::string format = "isograd-trace";
  int version = 1;
  Json config;                      ///< The case, for a reference model.
  std::optional<Json> script = {};  ///< For any other model.
  std::string device = "cpu";
  bool shares_devices = false;  ///< Several ranks on one GPU were asked for.
  bool shares_cores = false;

  bool goes_by_cpu_time() const { return shares_cores && device == "cpu"; }

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(format, version);
    field("case", self.config, may_be_absent);
    ISOGRAD_FIELDS(script);
    ISOGRAD_OPTIONAL_FIELDS(device, shares_devices, shares_cores);
  }
};

constexpr const char* parameter_kind = "parameter";
constexpr const char* gradient_kind = "gradient";

/// Part of a tensor: `range` of the flattened block that starts at `offset`.
struct Region {
  Shape offset;
  Shape extent;
  Range range;

  bool operator==(const Region&) const = default;
};

/// What a rank measures on a piece that it sketches.
struct Sketched {
  double squares = 0;  ///< Summed in fp64.
  double norm = 0;     ///< What PyTorch's norm() makes of it in fp32.

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(squares, norm); }
};

/// What clipping did to a gradient: the product is rounded to its dtype, and then limited.
struct Scaled {
  double factor = 1;
  std::optional<double> limit;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(factor, limit); }
};

struct Piece {
  std::string kind;
  std::string name;
  Shape shape;  ///< Of the whole tensor.
  Region region;
  std::optional<uint32_t> crc32;          ///< A copy may give this in place of its values.
  std::optional<Sketched> sketched = {};  ///< With this, a sketch and a sample stand beside the digest.
  // Only the recorder of scripts writes these.
  std::optional<Scaled> scaled = {};   ///< Its values are the gradient's, scaled.
  std::optional<int> written_at = {};  ///< They are in the rank's file of that earlier step.
  std::optional<Json> summary = {};    ///< A few numbers stand in for them.

  std::string key() const { return kind + "/" + name; }

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(kind, name, shape);
    field("offset", self.region.offset);
    field("extent", self.region.extent);
    field("range", self.region.range);
    ISOGRAD_FIELDS(crc32, sketched);
    if constexpr (!std::is_const_v<std::remove_reference_t<decltype(self)>>) {
      ISOGRAD_FIELDS(scaled, written_at, summary);
    }
  }
};

struct Timing {
  double step_seconds = 0;
  double wait_seconds = 0;  ///< In communication, whether waiting or moving data. NaN if that is not known.
  double cpu_seconds = 0;   ///< CPU time outside communication, for each thread.

  std::optional<double> bubble_seconds = {};  ///< The part of the wait that is a pipeline's.
  std::optional<double> started_at = {};      ///< On the host's monotonic clock.
  std::optional<double> queued_seconds = {};  ///< How long a GPU ran on after the host had queued the whole step.

  double compute_seconds() const { return step_seconds - wait_seconds; }
  /// Where ranks share cores, the clock also counts the others' turns, and only CPU time will do.
  double work_seconds(bool by_cpu_time) const { return by_cpu_time ? cpu_seconds : compute_seconds(); }

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(step_seconds, wait_seconds, cpu_seconds, bubble_seconds, started_at, queued_seconds);
  }
};

struct Memory {
  int64_t live_bytes = 0;  ///< After the step.
  int64_t peak_bytes = 0;
  int64_t parameter_bytes = 0;
  int64_t gradient_bytes = 0;
  int64_t optimizer_bytes = 0;
  std::optional<int64_t> reserved_bytes = {};  ///< The most that a caching allocator held.

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(live_bytes, peak_bytes, parameter_bytes, gradient_bytes, optimizer_bytes, reserved_bytes);
  }
};

struct Traffic {
  std::map<std::string, int64_t> payloads;
  std::map<std::string, std::vector<int>> groups;
  double bytes_sent = 0;

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(payloads);
    ISOGRAD_OPTIONAL_FIELDS(groups);
    ISOGRAD_FIELDS(bytes_sent);
  }
};

struct Clipping {
  double norm = 0;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(norm); }
};

struct Scaling {
  double scale = 1;  ///< Of this step's loss.
  bool skipped = false;
  std::optional<int> clean_steps = {};  ///< In a checkpoint: since the scale last changed.

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(scale, skipped, clean_steps); }
};

/// What one rank did in one step. The manifest after the last step has parameters and nothing else.
struct Manifest {
  int rank = 0;
  int step = 0;
  std::string host;
  std::string device;
  std::optional<std::string> device_uuid;
  double loss_sum = 0;
  int64_t loss_tokens = 0;
  int64_t tokens = 0;
  std::vector<Range> rows;
  std::vector<Range> positions;  ///< Of each of those rows. Empty for all.
  std::optional<Scaling> scaling;
  /// An object, so that a norm of NaN, which JSON writes as null, differs from no norm.
  std::optional<Clipping> clipping;
  std::optional<double> lr;
  std::optional<Timing> timing;
  std::optional<Memory> memory;
  std::optional<Traffic> traffic;
  std::optional<Json> script;
  std::vector<Piece> pieces;

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(rank, step);
    ISOGRAD_OPTIONAL_FIELDS(host, device);
    ISOGRAD_FIELDS(device_uuid, loss_sum, loss_tokens, tokens);
    ISOGRAD_OPTIONAL_FIELDS(rows, positions);
    ISOGRAD_FIELDS(scaling, clipping, lr, timing, memory, traffic, script, pieces);
  }
};

/// One rank's timed pass: a second run from the same start, with no pieces.
struct TimedPass {
  std::vector<Manifest> steps;  ///< Warm-up steps first.
  std::optional<double> gpu_utilisation;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(steps, gpu_utilisation); }
};

inline fs::path header_path(const fs::path& trace) { return trace / "trace.json"; }
fs::path step_folder(const fs::path& trace, int step);
fs::path rank_file(const fs::path& folder, int rank, const char* extension);
inline fs::path timed_path(const fs::path& trace, int rank) { return rank_file(trace / "timed", rank, ".json"); }
/// What a rank chose where rounding can flip a choice.
inline fs::path choices_path(const fs::path& trace, bool timed, int step, int rank) {
  return step_folder(timed ? trace / "timed" : trace, step) / fmt::format("choices-{}.safetensors", rank);
}
/// The judge follows the losses of so many steps, and so needs the timed pass's choices for them.
constexpr int most_gated_curve_steps = 5;

// These throw Damaged.
/// That no rank or step in a folder has a number from `count` on. It would never be judged.
void require_no_more(const fs::path& folder, const std::string& noun, int count);
Header read_header(const fs::path& trace);
Manifest read_manifest(const fs::path& folder, int rank);
TimedPass read_timed_pass(const fs::path& trace, int rank);

}  // namespace isograd::trace
