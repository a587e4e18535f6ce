#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace isograd {

enum class ScheduleKind { GPipe, OneFOneB, Interleaved, ZeroBubble };
enum class Wrap { Whole, Block, Size };
enum class OrderAxis { Pp, Dp, Tp };

constexpr int64_t largest_world = 1 << 20;

/// How a workload is spread over ranks. DDP, ZeRO, FSDP and HSDP are all (replicate, shard, zero).
struct Layout {
  int pp = 1;
  int replicate = 1;
  int shard = 1;
  int tp = 1;
  int zero = 0;  ///< What the shard axis splits: 1 optimizer state, 2 gradients too, 3 parameters too.
  Wrap wrap = Wrap::Block;
  int64_t wrap_size = 0;
  bool sp = false;
  ScheduleKind schedule = ScheduleKind::OneFOneB;
  int chunks = 1;         ///< Runs of layers on each stage.
  bool balanced = false;  ///< Chunks have equal FLOPs, not equal numbers of layers.
  int microbatches = 0;   ///< 0 until the case chooses it from the batch.
  int accumulate = 1;
  bool recompute = false;
  std::array<OrderAxis, 3> order = {OrderAxis::Pp, OrderAxis::Dp, OrderAxis::Tp};

  /// The keys that were given, in canonical order and spelling, with -1 resolved.
  std::vector<std::pair<std::string, std::string>> entries;

  int dp() const { return replicate * shard; }
  int world_size() const { return pp * dp() * tp; }
  /// Forward and backward passes of one replica in one step.
  int passes() const { return accumulate * microbatches; }

  /// "pp=2,ddp=2,zero=1", or "single". It parses back to the same layout.
  std::string text() const;
  /// "pp2-ddp2-zero1", for case ids.
  std::string slug() const;
};

/// The key=value items of a layout as people type it, in lower case, with no spaces or quotes.
std::vector<std::string> layout_items(const std::string& text);
/// `world` fills a degree of -1, and otherwise must equal the product of the degrees. Throws UsageError.
Layout parse_layout(const std::string& text, std::optional<int> world = std::nullopt);

const char* schedule_name(ScheduleKind kind);

}  // namespace isograd
