#include "harness/plan/layout.hpp"

#include <algorithm>
#include <map>

#include "harness/plan/key_reader.hpp"

namespace isograd {
namespace {

using Words = std::vector<std::string>;

constexpr size_t longest_layout = 1000;

const Words& keys_in_order() {
  static const Words keys = {"pp",       "ddp",    "fsdp",   "hsdp",         "zero",       "wrap",      "tp",   "sp",
                             "schedule", "chunks", "stages", "microbatches", "accumulate", "recompute", "order"};
  return keys;
}

const Words& schedule_names() {
  static const Words names = {"gpipe", "1f1b", "interleaved", "zero-bubble"};
  return names;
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
    layout_.sp = flag("sp") && layout_.tp > 1;
    layout_.recompute = flag("recompute");
    layout_.accumulate = count("accumulate", 1);
    for (const std::string& key : keys_in_order()) {
      if (has(key)) layout_.entries.emplace_back(key, given_[key]);
    }
    return layout_;
  }

 private:
  template <class... Parts>
  [[noreturn]] void reject(const Parts&... parts) const {
    refuse("layout ", quote(text_), ": ", parts...);
  }

  bool has(const std::string& key) const { return given_.contains(key); }

  void read_entries() {
    if (text_.size() > longest_layout) reject("it has over ", longest_layout, " bytes, the limit; shorten it");
    const Words items = layout_items(text_);
    if (items == Words{"single"}) return;
    for (const std::string& item : items) {
      const Words sides = split(item, '=');
      if (sides.size() != 2) reject(quote(item), " is not key=value; write a list such as ddp=2,tp=2");
      std::string key = sides[0];
      if (key == "dp_replicate") key = "ddp";
      if (key == "dp_shard") key = "fsdp";
      if (std::ranges::count(keys_in_order(), key) == 0) {
        reject(quote(key), " is not a layout key; ", suggest(key, keys_in_order()));
      }
      if (!given_.emplace(key, sides[1]).second) reject(key, " is given twice; keep one");
    }
    if (given_.empty()) reject("it is empty; write a list such as ddp=2,tp=2, or \"single\" for one device");
  }

  int degree(const std::string& key, const std::string& value) const {
    const int64_t number = parse_whole(value).value_or(0);
    if (number != -1 && (number < 1 || number > largest_world)) {
      reject(key, " is ", quote(value), ", but a degree is a whole number from 1 to ", largest_world,
             "; give one, or -1 for the ranks left over");
    }
    return static_cast<int>(number);
  }

  void read_degrees() {
    const std::map<std::string, int*> fields = {
        {"pp", &layout_.pp}, {"ddp", &layout_.replicate}, {"fsdp", &layout_.shard}, {"tp", &layout_.tp}};
    for (const auto& [key, field] : fields) {
      if (has(key)) *field = degree(key, given_[key]);
    }
    if (has("hsdp")) {
      if (has("ddp") || has("fsdp")) reject("hsdp sets both data-parallel degrees already; remove ddp and fsdp");
      const Words sides = split(given_["hsdp"], 'x');
      if (sides.size() != 2) reject("hsdp is ", quote(given_["hsdp"]), ", but takes replicas x shards; write hsdp=2x4");
      layout_.replicate = degree("hsdp", sides[0]);
      layout_.shard = degree("hsdp", sides[1]);
    }
    fit_world({&layout_.pp, &layout_.replicate, &layout_.shard, &layout_.tp});
    for (const auto& [key, field] : fields) {
      if (has(key)) given_[key] = cat(*field);
    }
    if (has("hsdp")) given_["hsdp"] = cat(layout_.replicate, 'x', layout_.shard);
  }

  void fit_world(const std::vector<int*>& degrees) const {
    int* open = nullptr;
    int64_t product = 1;
    for (int* degree : degrees) {
      if (*degree == -1 && open != nullptr) reject("only one degree can be -1; give the others");
      if (*degree == -1) open = degree;
      product *= std::abs(*degree);
      if (product > largest_world) reject("it needs more than ", largest_world, " ranks, the limit; lower a degree");
    }
    if (!world_) {
      if (open != nullptr)
        reject("-1 means the ranks left over, so it needs a world size; add --world N, or \"world\" in the suite");
    } else if (open != nullptr) {
      if (*world_ % product != 0) {
        reject("the other degrees multiply to ", product, ", which does not divide the world size ", *world_,
               "; use a world size that is a multiple of ", product);
      }
      *open = static_cast<int>(*world_ / product);
    } else if (*world_ != product) {
      reject("its degrees multiply to ", product, ", but the world size is ", *world_, "; use a world size of ",
             product, ", or make one degree -1");
    }
  }

  void read_zero() {
    const bool names_shards = has("fsdp") || has("hsdp");
    layout_.zero = names_shards ? 3 : 0;
    if (has("zero")) layout_.zero = number("zero", 0, 3);
    if (names_shards && layout_.zero == 0 && layout_.shard > 1) {
      reject("zero=0 shards nothing, but ", layout_.shard, " shards are asked for; use zero=1, 2 or 3, or ddp alone");
    }
    if (!names_shards && layout_.zero > 0) std::swap(layout_.replicate, layout_.shard);
    if (layout_.shard == 1) layout_.zero = 0;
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
      reject("wrap is ", quote(value),
             ", which is no policy; use whole, block, or size:N with N parameters, 1 or more");
    }
    given_["wrap"] = cat("size:", layout_.wrap_size);
  }

  void read_pipeline() {
    if (has("schedule")) {
      std::ranges::replace(given_["schedule"], '_', '-');
      const auto found = std::ranges::find(schedule_names(), given_["schedule"]);
      if (found == schedule_names().end()) {
        reject(quote(given_["schedule"]), " is not a schedule; ", suggest(given_["schedule"], schedule_names()));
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
      reject("stages is ", quote(given_["stages"]), ", but it says how the layers are cut; use even or balanced",
             parse_whole(given_["stages"]) ? cat(", and pp=", given_["stages"], " for the number of stages") : "");
    }
    layout_.balanced = has("stages") && given_["stages"] == "balanced" && layout_.pp > 1;
  }

  /// The axes named change places among themselves, and the others stay where the default has them.
  void read_order() {
    if (!has("order")) return;
    const Words axes = {"pp", "dp", "tp"};
    std::vector<size_t> named;
    Words names;
    for (const std::string& word : split(given_["order"], '-')) {
      const auto axis = static_cast<size_t>(std::ranges::find(axes, trim(word)) - axes.begin());
      if (axis == axes.size() || std::ranges::count(named, axis) > 0) {
        reject("order is ", quote(given_["order"]), ", but it lists pp, dp and tp, each once at most and outermost ",
               "first; write order=dp-pp-tp");
      }
      named.push_back(axis);
      names.push_back(axes[axis]);
    }
    std::vector<size_t> places = named;
    std::ranges::sort(places);
    for (size_t i = 0; i < named.size(); ++i) layout_.order.at(places[i]) = static_cast<OrderAxis>(named[i]);
    given_["order"] = join(names, "-");
  }

  int number(const std::string& key, int least, int most) {
    const int64_t value = parse_whole(given_[key]).value_or(least - 1);
    if (value < least || value > most) {
      reject(key, " is ", quote(given_[key]), ", which is out of range; use a whole number from ", least, " to ", most);
    }
    given_[key] = cat(value);
    return static_cast<int>(value);
  }

  int count(const std::string& key, int fallback) { return has(key) ? number(key, 1, 4096) : fallback; }

  bool flag(const std::string& key) {
    if (!has(key)) return false;
    const std::optional<bool> on = parse_switch(given_[key]);
    if (!on) reject(key, " is ", quote(given_[key]), ", but it is a switch; use on or off");
    given_[key] = *on ? "on" : "off";
    return *on;
  }

  const std::string& text_;
  std::optional<int> world_;
  std::map<std::string, std::string> given_;
  Layout layout_;
};

}  // namespace

std::vector<std::string> layout_items(const std::string& text) {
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
  Words items;
  for (const std::string& part : split(tidy, ',')) {
    Words words = split(part, ' ');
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

Layout parse_layout(const std::string& text, std::optional<int> world) { return LayoutParser(text, world).parse(); }

const char* schedule_name(ScheduleKind kind) { return schedule_names().at(static_cast<size_t>(kind)).c_str(); }

std::string Layout::text() const {
  Words items;
  for (const auto& [key, value] : entries) items.push_back(cat(key, '=', value));
  return items.empty() ? "single" : join(items, ",");
}

std::string Layout::slug() const {
  Words items;
  for (auto [key, value] : entries) {
    std::erase_if(value, [](char c) { return c == '-' || c == ':'; });
    if (key == "schedule" || key == "stages" || key == "wrap" || key == "order") {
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
