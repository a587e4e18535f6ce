#include "harness/judge/audit/copies.hpp"

#include <ranges>

#include "harness/judge/tolerance.hpp"

namespace isograd::judge::audit {
namespace {

bool has_gradient(const Held& held) { return held.piece->has_gradient(); }

/// For each rank, the first that is like it.
std::map<int, int> sets_of(const std::vector<Held>& holders, const auto& are_alike) {
  std::vector<const Held*> firsts;
  std::map<int, int> sets;
  for (const Held& held : holders) {
    const auto first = std::ranges::find_if(firsts, [&](const Held* other) { return are_alike(*other, held); });
    sets[held.rank] = first == firsts.end() ? firsts.emplace_back(&held)->rank : (*first)->rank;
  }
  return sets;
}

bool is_one_set(const std::map<int, int>& sets) {
  return std::ranges::all_of(sets, [&](const auto& entry) { return entry.second == sets.begin()->second; });
}

bool have_equal_values(const Held& a, const Held& b) { return are_equal(a.piece->parameter, b.piece->parameter); }

/// At any moment, since a wrong clipping may part them.
bool have_like_gradients(const Held& a, const Held& b) {
  return std::ranges::any_of(std::array{&Piece::reduced, &Piece::given, &Piece::applied}, [&](Sums Piece::* moment) {
    const Sums& own = a.piece->*moment;
    const Sums& other = b.piece->*moment;
    return !own.empty() && !other.empty() && distance(own, other) < k * eps_of(a.record->precision) * norm_of(own);
  });
}

/// Experts may all start from one dense layer.
bool may_be_equal_by_chance(const Held& held, bool is_cut_by_hand) {
  return (is_cut_by_hand && held.piece->is_constant) ||
         (held.record->splits_model() && lower(held.piece->name).find("expert") != std::string::npos);
}

}  // namespace

bool are_equal(const Sums& a, const Sums& b) {
  return distance(a, b) <= sums_tolerance * norm_of(a) &&
         std::abs(norm_of(a) - norm_of(b)) <= sums_tolerance * norm_of(a);
}

int Layout::stages() const { return stages_.empty() ? 1 : std::ranges::max(stages_ | std::views::values) + 1; }

Layout::Identity Layout::identify(const std::string& name, int rank) const {
  const Identity own{name, stage_of(rank)};
  return ties_.contains(own) ? ties_.at(own) : own;
}

void Layout::find_stages(const Records& records) {
  for (const auto& [first, record] : records) {
    if (stages_.contains(first) || record.peers.empty()) continue;
    std::set<int> pipeline = {first};
    for (std::vector<int> pending = {first}; !pending.empty();) {
      const auto known = records.find(pending.back());
      pending.pop_back();
      for (const int peer : known == records.end() ? std::vector<int>{} : known->second.peers) {
        if (pipeline.insert(peer).second) pending.push_back(peer);
      }
    }
    int stage = 0;
    for (const int rank : pipeline) stages_[rank] = stage++;
  }
}

/// Stages that were made from one seed may have equal layers too, but then neither is an embedding.
void Layout::find_ties(const Records& records) {
  for (const auto& [rank, record] : records) {
    for (const Piece& own : record.pieces) {
      if (stages_.empty() || stage_of(rank) > 0 || !own.is_embedding || own.is_constant || own.parameter.empty())
        continue;
      for (const auto& [other_rank, other] : records) {
        if (stage_of(other_rank) == 0) continue;
        const auto tied = std::ranges::find_if(other.pieces, [&](const Piece& piece) {
          return piece.elements == own.elements && !piece.parameter.empty() &&
                 are_equal(own.parameter, piece.parameter);
        });
        if (tied != other.pieces.end()) ties_[{tied->name, stage_of(other_rank)}] = {own.name, 0};
      }
    }
  }
}

void Layout::learn(const std::map<std::string, std::vector<Held>>& places) {
  std::map<std::string, std::map<int, int>> fresh;
  for (const auto& [key, holders] : places) {
    if (holders.size() < 2 || sets_.contains(key)) continue;
    std::map<int, int>& sets = fresh[key] = sets_of(holders, have_equal_values);
    if (is_one_set(sets)) continue;
    const auto was_reduced = [&](const Held& held) {
      return has_gradient(held) && has_gradient(holders.front()) &&
             are_equal(held.piece->applied, holders.front().piece->applied);
    };
    // Tensor parallelism gives the parts of a weight equal gradients only if they have equal values.
    if (std::ranges::all_of(holders, was_reduced)) {
      apart_.insert(key);
      sets.clear();
    }
    is_cut_by_hand_ = is_cut_by_hand_ || !sets.empty();
  }
  for (auto& [key, sets] : fresh) {
    const std::vector<Held>& holders = places.at(key);
    if (!sets.empty() && may_be_equal_by_chance(holders.front(), is_cut_by_hand_)) {
      if (!std::ranges::all_of(holders, has_gradient)) continue;
      sets = sets_of(holders,
                     [](const Held& a, const Held& b) { return have_equal_values(a, b) && have_like_gradients(a, b); });
    }
    sets_[key] = is_one_set(sets) ? std::map<int, int>{} : std::move(sets);
  }
}

std::map<int, std::vector<Held>> Layout::copies_at(const std::string& place, const std::vector<Held>& holders) const {
  const auto sets = sets_.find(place);
  std::map<int, std::vector<Held>> copies;
  for (const Held& held : holders) {
    int set = sets != sets_.end() && sets->second.empty() ? -1 : held.rank;
    if (sets != sets_.end() && sets->second.contains(held.rank)) set = sets->second.at(held.rank);
    copies[set].push_back(held);
  }
  return copies;
}

std::vector<Spread> Layout::spread(const Records& records, bool may_learn) {
  if (may_learn && !std::exchange(has_learnt_, true)) {
    find_stages(records);
    find_ties(records);
  }
  std::map<Identity, size_t> numbers;
  std::vector<Spread> all;
  const auto number_of = [&](const std::string& name, int rank) {
    const auto [entry, is_new] = numbers.try_emplace(identify(name, rank), all.size());
    if (is_new) all.push_back({entry->first.first, {}, {}});
    return entry->second;
  };
  std::map<std::string, std::vector<Held>> places;
  for (const auto& [rank, record] : records) {
    for (const Piece& piece : record.pieces) {
      if (piece.parameter.empty()) continue;
      number_of(piece.name, rank);
      const auto [name, stage] = identify(piece.name, rank);
      places[fmt::format("{}\n{}\n{}{}", name, stage, piece.part, piece.is_shard ? "'" : "")].push_back(
          {rank, &piece, &record});
    }
    for (const Source& source : record.sources) {
      const size_t number = number_of(source.name, rank);
      all[number].sources.emplace_back(rank, &source);
    }
  }
  if (may_learn) learn(places);
  for (const auto& [key, holders] : places) {
    Spread& spread = all[number_of(holders.front().piece->name, holders.front().rank)];
    spread.starts_apart = spread.starts_apart || apart_.contains(key);
    for (auto& [set, copies] : copies_at(key, holders)) spread.parts.push_back({std::move(copies), key});
  }
  return all;
}

}  // namespace isograd::judge::audit
