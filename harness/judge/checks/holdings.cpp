// One rank's copy can cover a tensor, so these see that no other rank's copy is left out, and thereby unchecked.

#include <set>

#include "harness/judge/checks/checks.hpp"

namespace isograd::judge {

void require_copies(const trace::PieceReader& pieces, const std::function<int(const std::string&)>& copies_of) {
  // An idle rank has a finding of its own.
  if (std::ranges::any_of(pieces.manifests(), [](const trace::Manifest& rank) { return rank.pieces.empty(); })) return;
  for (const auto& [key, entry] : pieces.entries()) {
    const int copies = copies_of(key);
    int64_t held = 0;
    std::set<int> all;
    for (const trace::Part& part : entry.parts) {
      std::set<int> ranks;
      add_holders(ranks, part);
      held += std::ssize(ranks) * part.region.range.size();
      all.merge(ranks);
    }
    if (held >= copies * elements(entry.shape)) continue;
    throw trace::Damaged(
        "{} replicas have {}, but the pieces of {} make fewer copies of it. Each gives its values or a crc32", copies,
        printable(key), numbered("rank", listed(all)));
  }
}

void require_gradients(const trace::PieceReader& pieces, const char* kind, bool may_be_partitioned) {
  struct Lack {
    int rank;
    std::string name;
    bool has_none;
  };
  std::vector<Lack> lacks;
  int64_t parameters = 0;
  int64_t gradients = 0;
  for (const trace::Manifest& manifest : pieces.manifests()) {
    std::map<std::string, int64_t> given;
    for (const trace::Piece& piece : manifest.pieces) {
      if (piece.kind == kind) given[piece.name] += piece.region.range.size();
    }
    for (const trace::Piece& piece : manifest.pieces) {
      if (piece.kind != trace::parameter_kind || !pieces.entries().contains(piece_key(kind, piece.name))) continue;
      const int64_t own = given.contains(piece.name) ? given.at(piece.name) : 0;
      parameters += piece.region.range.size();
      gradients += own;
      if (own < piece.region.range.size()) lacks.push_back({manifest.rank, piece.name, given.empty()});
    }
  }
  // Under ZeRO a rank may have all parameters, and only its share of the gradients, which is half of them at most.
  if (may_be_partitioned && 4 * gradients < 3 * parameters)
    std::erase_if(lacks, [](const Lack& lack) { return !lack.has_none; });
  if (lacks.empty()) return;
  throw trace::Damaged("rank {} trains {}, but gives neither its gradient nor a crc32 of it", lacks.front().rank,
                       printable(lacks.front().name));
}

}  // namespace isograd::judge
