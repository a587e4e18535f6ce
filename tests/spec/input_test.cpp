// Suites and layouts as people save and type them.

#include "harness/spec/suite.hpp"
#include "tests/support/refusal.hpp"

namespace isograd {
namespace {

using testing::HasSubstr;

constexpr const char* clean = R"({
  "description": "Größe, // not a comment,]",
  "defaults": {"model": "gpt2-tiny", "batch": 32, "gate_balance": true},
  "cases": [
    {"layout": "hsdp=2x2,tp=2", "lr": 0.001},
    {"matrix": {"precision": ["fp32", "bf16"], "seed": [1, 2]}, "exclude": [{"precision": "bf16", "seed": 2}]}
  ]
})";

Json meaning_of(const std::string& text) {
  const Suite suite = parse_suite("test", text, Json::object());
  Json meaning = {suite.description};
  for (const Case& c : suite.cases) meaning.push_back({c.id, c.config});
  return meaning;
}

std::string with(std::string text, const std::string& old, const std::string& replacement) {
  EXPECT_THAT(text, HasSubstr(old));
  for (size_t at = text.find(old); at != std::string::npos; at = text.find(old, at + replacement.size()))
    text.replace(at, old.size(), replacement);
  return text;
}

std::string utf16(bool big_endian) {
  std::string bytes;
  for (const char c : with(with(clean, "ö", "\xf6"), "ß", "\xdf"))
    bytes += big_endian ? std::string{'\0', c} : std::string{c, '\0'};
  return (big_endian ? "\xfe\xff" : "\xff\xfe") + bytes;
}

TEST(Input, EveryWayToSaveOrTypeASuiteMeansTheSame) {
  const std::vector<std::string> variants = {
      "\xef\xbb\xbf" + std::string(clean),
      with(clean, "\n", "\r\n"),
      with(with(clean, "\"cases\": [", "\"cases\": [ // all"), "\n", "\r"),
      utf16(false),
      utf16(true),
      with(clean, "  ", "\u00a0\t"),
      with(with(clean, "}]}\n", "},/* last */],},\n"), "true}", "true,}"),
      with(with(clean, "\"model\"", "\" Model \""), "\"cases\"", "\"CASES\""),
      with(with(clean, "gpt2-tiny", " GPT2-Tiny"), "\"precision\": \"bf16\"", "\"Precision\": \"BF16\""),
      with(with(with(clean, "32,", "\" 32\","), "0.001", "\"+1E-3\""), "\"seed\": 2", "\"seed\": \"2\""),
      with(with(clean, "32,", "32.0,"), "true", "\"Yes\""),
      with(clean, "hsdp=2x2,tp=2", " TP = 2 ; HSDP = 2 × 2, "),
  };
  ASSERT_EQ(meaning_of(clean).size(), 5);
  ASSERT_EQ(meaning_of(clean)[0], "Größe, // not a comment,]");
  for (const std::string& variant : variants) EXPECT_EQ(meaning_of(variant), meaning_of(clean)) << printable(variant);
}

TEST(Input, AMistakeIsNamedWithItsLine) {
  const std::vector<std::pair<std::string, std::string>> mistakes = {
      {with(clean, "\"batch\"", "\"bacth\""), R"(line 3: "bacth" is not a key of "defaults"; did you mean "batch")"},
      {with(clean, "\"lr\"", "\n\"LAYOUT\""),
       R"(line 6: the key "layout" is given twice in one object, first on line 5)"},
      {with(clean, "32,", "\"1.000\","), "line 3, for entry 1 of \"cases\": batch is \"1.000\""},
      {with(clean, "0.001", "\"0,001\""), "line 5, for entry 1 of \"cases\": lr is \"0,001\""},
      {with(clean, "[\"fp32\",", "[\n\n\"fp23\",\n"), "line 8, for entry 2 of \"cases\": precision is \"fp23\""},
      {with(clean, "\"lr\"", "\n\"resume_from\": \"tp=3\",\n\"lr\""), "line 6, for entry 1"},
      {with(clean, "\"lr\"", "\n\"expect\": {\"status\": \"bad\"},\n\"lr\""), "line 6, for entry 1"},
      {with(clean, "\"seed\": 2", "\"seed\": 3"), "line 6: exclusion"},
      {with(clean, "ö", "\xf6"), "line 2, column"},
      {with(clean, "ö", "\xf6"), "Save the file as UTF-8"},
      {utf16(false).substr(2), "line 1: there is a zero byte"},
      {utf16(false) + "x", "line 8: its UTF-16 is damaged"},
      {with(clean, "\"gpt2-tiny\"", "“gpt2-tiny”"), "line 3: text must be in straight double quotes"},
      {with(clean, "\"lr\"", "lr"), "line 5: a key must be in double quotes"},
      {with(clean, "[1, 2]", "[1,, 2]"), "line 6, column"},
      {with(clean, "[1, 2]", "[,]"), "line 6, column"},
      {with(clean, "0.001", "1e999"), "line 5, column 43: number overflow"},
      {with(clean, "\"cases\"", "/* \"cases\""), "missing closing '*/'"},
  };
  for (const auto& item : mistakes) EXPECT_THAT(refusal([&] { meaning_of(item.first); }), HasSubstr(item.second));
}

TEST(Input, LimitsAreNamed) {
  const auto repeated = [](const std::string& item, size_t times) { return join(std::vector(times, item), ","); };
  const std::string hundred = fmt::format("[{}]", repeated("{}", 100));
  const std::string square = fmt::format(R"({{"matrix": {{"a": {}, "b": {}}}}})", hundred, hundred);
  const std::vector<std::pair<std::string, std::string>> excesses = {
      {std::string(5 << 20, ' '), "over 4194304 bytes"},
      {fmt::format("[{}]", repeated("1", 300000)), "over 250000 values"},
      {fmt::format(R"({{"cases": [{}]}})", with(square, "\"b\"", "\"c\": [{}, {}], \"b\"")),
       "the matrix expands to more than 10000"},
      {fmt::format("{{\"cases\": [{},\n{{}}]}}", square), "line 2: by here the suite has more than 10000 cases"},
      {fmt::format(R"({{"cases": [{{"name": "{}"}}]}})", std::string(20000, 'a')), "name has over 16384 bytes"},
      {fmt::format(R"({{"cases": [{{"exclude": [{}]}}]}})", repeated("{}", 101)), "over 100 exclusions"},
  };
  for (const auto& item : excesses) EXPECT_THAT(refusal([&] { meaning_of(item.first); }), HasSubstr(item.second));
}

TEST(Input, LayoutsAsTheyAreTyped) {
  for (const char* typed : {"pp=2 ddp=2 schedule=zero_bubble", "\"PP\"='2';DDP = 2.0,schedule= Zero–Bubble,\r\n",
                            "pp =2\tddp=−1 schedule = zero-bubble"})
    EXPECT_EQ(parse_layout(typed, 4).text(), "pp=2,ddp=2,schedule=zero-bubble") << typed;
  EXPECT_THAT(refusal([] { parse_layout("ddp=1 6"); }), HasSubstr("ddp is \"1 6\""));
  EXPECT_THAT(refusal([] { parse_layout("ddp=2 tp"); }), HasSubstr("ddp is"));
  EXPECT_THAT(refusal([] { parse_layout("ddp=2 DDP=2"); }), HasSubstr("given twice"));
}

}  // namespace
}  // namespace isograd
