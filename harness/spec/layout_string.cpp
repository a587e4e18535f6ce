#include "harness/spec/layout_string.hpp"

#include <algorithm>
#include <map>

#include "harness/spec/key_reader.hpp"

namespace isograd {
namespace {

constexpr size_t longest_layout = 1000;

Strings keys_in_order() {
  Strings keys;
  for (const AxisSpec& spec : axis_table()) append(keys, spec.keys);
  append(keys, {expert_key, "schedule", "chunks", "stages", "microbatches", "accumulate", "recompute", "order"});
  return keys;
}

class LayoutParser {
 public:
  LayoutParser(const std::string& text, std::optional<int> world) : text_(text), world_(world) {}

  Layout parse() {
    read_entries();
    read_degrees();
    read_zero();
    read_wrap();
    read_pipeline();
    read_order();
    read_experts_and_context();
    layout_.sp = flag("sp") && layout_.tp > 1;
    layout_.recompute = flag("recompute");
    layout_.accumulate = count("accumulate", 1);
    for (const std::string& key : keys_in_order()) {
      if (has(key)) layout_.entries.emplace_back(key, given_[key]);
    }
    return layout_;
  }

 private:
  template <class... Values>
  [[noreturn]] void reject(fmt::format_string<Values...> message, Values&&... values) const {
    blame("layout", "layout {}: {}", quote(text_), fmt::format(message, std::forward<Values>(values)...));
  }

  bool has(const std::string& key) const { return given_.contains(key); }

  void read_entries() {
    if (text_.size() > longest_layout) reject("it has over {} bytes, the limit; shorten it", longest_layout);
    const Strings items = layout_items(text_);
    if (items == Strings{"single"}) return;
    for (const std::string& item : items) {
      const Strings sides = split(item, '=');
      if (sides.size() != 2) reject("{} is not key=value; write a list such as ddp=2,tp=2", quote(item));
      const auto named = std::ranges::find(axis_table(), sides[0], &AxisSpec::name);
      const std::string key = named == axis_table().end() ? sides[0] : named->keys.front();
      if (!contains(keys_in_order(), key)) {
        reject("{} is not a layout key; {}", quote(key), suggest(key, keys_in_order()));
      }
      if (!given_.emplace(key, sides[1]).second) reject("{} is given twice; keep one", key);
    }
    if (given_.empty()) reject(R"(it is empty; write a list such as ddp=2,tp=2, or "single" for one device)");
  }

  int degree(const std::string& key, const std::string& value) const {
    const int64_t number = parse_whole(value).value_or(0);
    if (number != -1 && (number < 1 || number > largest_world)) {
      reject("{} is {}, but a degree is a whole number from 1 to {}; give one, or -1 for the ranks left over", key,
             quote(value), largest_world);
    }
    return static_cast<int>(number);
  }

  void read_degrees() {
    for (const AxisSpec& spec : axis_table()) {
      if (const std::string& key = spec.keys.front(); has(key)) layout_.*spec.degree = degree(key, given_[key]);
    }
    if (has("hsdp")) {
      if (has("ddp") || has("fsdp")) reject("hsdp sets both data-parallel degrees already; remove ddp and fsdp");
      const Strings sides = split(given_["hsdp"], 'x');
      if (sides.size() != 2) reject("hsdp is {}, but takes replicas x shards; write hsdp=2x4", quote(given_["hsdp"]));
      layout_.replicate = degree("hsdp", sides[0]);
      layout_.shard = degree("hsdp", sides[1]);
    }
    fit_world();
    for (const AxisSpec& spec : axis_table()) {
      if (has(spec.keys.front())) given_[spec.keys.front()] = std::to_string(layout_.*spec.degree);
    }
    if (has("hsdp")) given_["hsdp"] = fmt::format("{}x{}", layout_.replicate, layout_.shard);
  }

  void fit_world() {
    int* open = nullptr;
    int64_t product = 1;
    for (const AxisSpec& spec : axis_table()) {
      int* degree = &(layout_.*spec.degree);
      if (*degree == -1 && open != nullptr) reject("only one degree can be -1; give the others");
      if (*degree == -1) open = degree;
      product *= std::abs(*degree);
      if (product > largest_world) reject("it needs more than {} ranks, the limit; lower a degree", largest_world);
    }
    if (!world_) {
      if (open != nullptr)
        reject("-1 means the ranks left over, so it needs a world size; add --world N, or \"world\" in the suite");
    } else if (open != nullptr) {
      if (*world_ % product != 0) {
        reject(
            "the other degrees multiply to {}, which does not divide the world size {}; use a world size that is a "
            "multiple of {}",
            product, *world_, product);
      }
      *open = static_cast<int>(*world_ / product);
    } else if (*world_ != product) {
      reject("its degrees multiply to {}, but the world size is {}; use a world size of {}, or make one degree -1",
             product, *world_, product);
    }
  }

  void read_zero() {
    const bool names_shards = has("fsdp") || has("hsdp");
    layout_.zero = names_shards ? 3 : 0;
    if (has("zero")) layout_.zero = number("zero", 0, 3);
    if (names_shards && layout_.zero == 0 && layout_.shard > 1) {
      reject("zero=0 shards nothing, but {} shards are asked for; use zero=1, 2 or 3, or ddp alone", layout_.shard);
    }
    if (!names_shards && layout_.zero > 0) std::swap(layout_.replicate, layout_.shard);
    if (layout_.shard == 1 && layout_.cp == 1) layout_.zero = 0;
  }

  void read_wrap() {
    if (!has("wrap") || given_["wrap"] == "block") return;
    const std::string value = given_["wrap"];
    if (value == "whole") {
      layout_.wrap = Wrap::Whole;
      return;
    }
    layout_.wrap = Wrap::Size;
    layout_.wrap_size = value.starts_with("size:") ? parse_whole(value.substr(5)).value_or(0) : 0;
    if (layout_.wrap_size < 1) {
      reject("wrap is {}, which is no policy; use whole, block, or size:N with N parameters, 1 or more", quote(value));
    }
    given_["wrap"] = fmt::format("size:{}", layout_.wrap_size);
  }

  void read_pipeline() {
    if (has("schedule")) {
      std::ranges::replace(given_["schedule"], '_', '-');
      const auto found = std::ranges::find(schedule_names(), given_["schedule"]);
      if (found == schedule_names().end()) {
        reject("{} is not a schedule; {}", quote(given_["schedule"]), suggest(given_["schedule"], schedule_names()));
      }
      layout_.schedule = static_cast<ScheduleKind>(found - schedule_names().begin());
    }
    const bool interleaved = layout_.schedule == ScheduleKind::Interleaved;
    layout_.chunks = count("chunks", interleaved ? 2 : 1);
    if (layout_.chunks > 1 && !interleaved) {
      reject("only the interleaved schedule has several chunks a stage; add schedule=interleaved, or remove chunks");
    }
    if (layout_.pp == 1) layout_.chunks = 1;
    layout_.microbatches = count("microbatches", 0);
    if (has("stages") && given_["stages"] != "even" && given_["stages"] != "balanced") {
      reject(
          "stages is {}, but it says how the layers are cut; use even or balanced{}", quote(given_["stages"]),
          parse_whole(given_["stages"]) ? fmt::format(", and pp={} for the number of stages", given_["stages"]) : "");
    }
    layout_.balanced = has("stages") && given_["stages"] == "balanced" && layout_.pp > 1;
  }

  void read_experts_and_context() {
    if (has("attention")) {
      std::ranges::replace(given_["attention"], '_', '-');
      layout_.ring = given_["attention"] == "ring";
      if (!layout_.ring && given_["attention"] != "all-to-all")
        reject("attention is {}, but it says how cp ranks attend; use ring or all-to-all", quote(given_["attention"]));
    }
    if (!has(expert_key)) return;
    const int parts = layout_.token_parts();
    layout_.ep = degree(expert_key, given_[expert_key]);
    if (layout_.ep == -1) layout_.ep = parts;
    if (parts % layout_.ep != 0) {
      reject(
          "ep is carved out of the {} that have other tokens (ddp x fsdp x cp), which {} does not divide; use a layout "
          "such as fsdp={},ep={}",
          count_of(parts, "rank"), layout_.ep, layout_.ep, layout_.ep);
    }
    given_[expert_key] = std::to_string(layout_.ep);
  }

  /// The axes named change places among themselves, and the others stay where the default has them.
  void read_order() {
    if (!has("order")) return;
    Strings usual;
    for (const AxisSpec& spec : axis_table()) {
      if (!contains(usual, spec.order_key)) usual.push_back(spec.order_key);
    }
    Strings named;
    for (const std::string& word : split(given_["order"], '-')) {
      if (!contains(usual, trim(word)) || contains(named, trim(word))) {
        reject("order is {}, but it lists {}, each once at most and outermost first; write order=dp-pp-tp",
               quote(given_["order"]), join(usual, ", ", " and "));
      }
      named.push_back(trim(word));
    }
    auto next = named.begin();
    for (const std::string& key : usual) {
      const std::string& here = contains(named, key) ? *next++ : key;
      for (const AxisSpec& spec : axis_table()) {
        if (spec.order_key == here) layout_.order.push_back(spec.axis);
      }
    }
    given_["order"] = join(named, "-");
  }

  int number(const std::string& key, int least, int most) {
    const int64_t value = parse_whole(given_[key]).value_or(least - 1);
    if (value < least || value > most) {
      reject("{} is {}, which is out of range; use a whole number from {} to {}", key, quote(given_[key]), least, most);
    }
    given_[key] = fmt::to_string(value);
    return static_cast<int>(value);
  }

  int count(const std::string& key, int fallback) { return has(key) ? number(key, 1, 4096) : fallback; }

  bool flag(const std::string& key) {
    if (!has(key)) return false;
    const std::optional<bool> on = parse_switch(given_[key]);
    if (!on) reject("{} is {}, but it is a switch; use on or off", key, quote(given_[key]));
    given_[key] = *on ? "on" : "off";
    return *on;
  }

  const std::string& text_;
  std::optional<int> world_;
  std::map<std::string, std::string> given_;
  Layout layout_;
};

}  // namespace

Strings layout_items(const std::string& text) {
  // What word processors and shells leave in pasted text.
  static const std::map<std::string_view, std::string_view> plain = {{"×", "x"}, {"–", "-"}, {"−", "-"}, {"\"", ""},
                                                                     {"'", ""},  {"“", ""},  {"”", ""},  {"‘", ""},
                                                                     {"’", ""},  {";", ","}};
  const std::string lowered = lower(text);
  std::string tidy;
  for (std::string_view rest = lowered; !rest.empty();) {
    const auto known = std::ranges::find_if(plain, [&](const auto& entry) { return rest.starts_with(entry.first); });
    const size_t blank = blank_length(rest);
    const std::string_view first = rest.substr(0, 1);
    tidy += known != plain.end() ? known->second : (blank > 0 ? " " : first);
    rest.remove_prefix(known != plain.end() ? known->first.size() : std::max<size_t>(blank, 1));
  }
  // A space separates two items only before a key, so "hsdp = 2 x 4" is one item, and "ddp=1 6" stays wrong.
  Strings items;
  for (const std::string& part : split(tidy, ',')) {
    Strings words = split(part, ' ');
    std::erase(words, "");
    for (size_t i = 0; i < words.size(); ++i) {
      const std::string& word = words[i];
      const bool is_key = !word.starts_with('=') && (word.find('=') != std::string::npos ||
                                                     (i + 1 < words.size() && words[i + 1].starts_with('=')));
      if (i == 0 || (is_key && !items.back().ends_with('='))) items.emplace_back();
      const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
      if (!items.back().empty() && is_digit(items.back().back()) && is_digit(word.front())) items.back() += ' ';
      items.back() += word;
    }
  }
  return items;
}

void require_layout_item(const std::string& item) {
  // These two keys need another beside them.
  const std::string key = split(item, '=').front();
  if (key == "chunks") parse_layout(item + ",schedule=interleaved");
  if (key == expert_key) parse_layout("ddp" + item.substr(key.size()));
  if (key != "chunks" && key != expert_key) parse_layout(item);
}

std::string spell_layout(const Layout& layout) {
  Strings items;
  const auto add = [&](bool is_needed, const std::string& key, const auto& value) {
    if (is_needed) items.push_back(fmt::format("{}={}", key, value));
  };
  const int zero = layout.shard > 1 || layout.cp > 1 ? layout.zero : 0;
  const bool is_hybrid = layout.replicate > 1 && zero > 0;
  const bool is_fsdp = zero == 3 && layout.shard > 1;
  add(layout.pp > 1, "pp", layout.pp);
  add(is_hybrid, "hsdp", fmt::format("{}x{}", layout.replicate, layout.shard));
  add(!is_hybrid && layout.dp() > 1, is_fsdp ? "fsdp" : "ddp", layout.dp());
  add(zero != (is_hybrid || is_fsdp ? 3 : 0), "zero", zero);
  add(layout.wrap != Wrap::Block, "wrap",
      layout.wrap == Wrap::Whole ? "whole" : fmt::format("size:{}", layout.wrap_size));
  add(layout.cp > 1, "cp", layout.cp);
  add(layout.cp > 1 && !layout.ring, "attention", "all-to-all");
  add(layout.tp > 1, "tp", layout.tp);
  add(layout.tp > 1 && layout.sp, "sp", "on");
  add(layout.ep > 1, expert_key, layout.ep);
  add(layout.schedule != ScheduleKind::OneFOneB, "schedule", schedule_name(layout.schedule));
  add(layout.pp > 1 && layout.schedule == ScheduleKind::Interleaved && layout.chunks != 2, "chunks", layout.chunks);
  add(layout.pp > 1 && layout.balanced, "stages", "balanced");
  add(layout.microbatches > (layout.pp > 1 ? 0 : 1), "microbatches", layout.microbatches);
  add(layout.accumulate > 1, "accumulate", layout.accumulate);
  add(layout.recompute, "recompute", "on");
  Axes used = layout.order;
  std::erase_if(used, [&](Axis axis) { return layout.degree(axis) == 1; });
  Strings order;
  for (const Axis axis : used) {
    if (!contains(order, spec_of(axis).order_key)) order.push_back(spec_of(axis).order_key);
  }
  add(!std::ranges::is_sorted(used), "order", join(order, "-"));
  return items.empty() ? "single" : join(items, ",");
}

Layout parse_layout(const std::string& text, std::optional<int> world) { return LayoutParser(text, world).parse(); }

}  // namespace isograd
