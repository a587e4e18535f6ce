#include "harness/plan/layout.hpp"

#include <ranges>

#include "harness/support/text.hpp"

namespace isograd {
namespace {

template <class Counts>
int product_of(const Layout& layout, Counts counts) {
  int product = 1;
  for (const AxisSpec& spec : axis_table()) product *= counts(spec) ? layout.*spec.degree : 1;
  return product;
}

}  // namespace

const Strings& schedule_names() {
  static const Strings names = {"gpipe", "1f1b", "interleaved", "zero-bubble"};
  return names;
}

int Layout::parts(Splits what) const {
  return product_of(*this, [&](const AxisSpec& spec) { return spec.splits == what; });
}

int Layout::carved(Axis axis) const {
  int rest = ep;
  for (const AxisSpec& spec : std::views::reverse(axis_table())) {
    const int own = spec.splits_tokens() ? std::gcd(rest, degree(spec.axis)) : 1;
    if (spec.axis == axis) return own;
    rest /= own;
  }
  return 1;
}

int Layout::copies(bool of_expert) const {
  int count = 1;
  for (const AxisSpec& spec : axis_table()) {
    if (spec.splits_tokens() && !shards_state(spec.axis))
      count *= degree(spec.axis) / (of_expert ? carved(spec.axis) : 1);
  }
  return count;
}

std::vector<Range> Layout::positions(int cp_index, int64_t seq_len) const {
  const Range row{0, seq_len};
  if (cp == 1) return {row};
  const int pieces = 2 * cp;
  return {row.part(cp_index, pieces), row.part(pieces - 1 - cp_index, pieces)};
}

int Layout::world_size() const {
  return product_of(*this, [](const AxisSpec&) { return true; });
}

int Layout::pieces_of_a_matrix() const {
  return product_of(*this,
                    [&](const AxisSpec& spec) { return shards_state(spec.axis) || spec.splits == Splits::Features; });
}

Layout Layout::of_one_replica() const {
  Layout replica = *this;
  for (const AxisSpec& spec : axis_table()) {
    if (spec.splits == Splits::Rows) replica.*spec.degree = 1;
  }
  replica.zero = 0;
  replica.ep = carved(Axis::Cp);
  return replica;
}

std::vector<std::pair<int, std::string>> Layout::named_degrees() const {
  std::vector<std::pair<int, std::string>> named;
  const auto add = [&](const AxisSpec& spec) {
    named.emplace_back(this->*spec.degree, "the " + spec.name + " degree");
  };
  for (const AxisSpec& spec : axis_table()) {
    if (spec.splits == Splits::Rows) add(spec);
  }
  named.emplace_back(dp(), "the data-parallel degree");
  add(spec_of(Axis::Cp));
  for (const AxisSpec& spec : std::views::reverse(axis_table())) {
    if (!spec.splits_tokens()) add(spec);
  }
  append(named, {{microbatches, "the micro-batch count"},
                 {accumulate, "the accumulation count"},
                 {passes(), "the number of passes"},
                 {world_size(), "the world size"}});
  return named;
}

std::string Layout::text() const {
  Strings items;
  for (const auto& [key, value] : entries) items.push_back(fmt::format("{}={}", key, value));
  return items.empty() ? "single" : join(items, ",");
}

std::string Layout::slug() const {
  Strings items;
  for (auto [key, value] : entries) {
    std::erase_if(value, [](char c) { return c == '-' || c == ':'; });
    if (key == "schedule" || key == "stages" || key == "wrap" || key == "order" || key == "attention") {
      items.push_back(value);
    } else if (value == "on" || value == "off") {
      items.push_back(value == "on" ? key : "no" + key);
    } else {
      items.push_back((key == "microbatches" ? "mb" : key) + value);
    }
  }
  return items.empty() ? "single" : join(items, "-");
}

}  // namespace isograd
