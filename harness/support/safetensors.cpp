#include "harness/support/safetensors.hpp"

#include <fcntl.h>

#include <bit>

#include "harness/support/error.hpp"
#include "harness/support/fields.hpp"

namespace isograd {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

SafetensorsEntry parse_entry(const std::string& name, const Json& json, Range data) {
  static const std::map<std::string, int> sizes = {{"F64", 8},     {"I64", 8}, {"U64", 8},  {"F32", 4}, {"I32", 4},
                                                   {"U32", 4},     {"F16", 2}, {"BF16", 2}, {"I16", 2}, {"U16", 2},
                                                   {"F8_E4M3", 1}, {"I8", 1},  {"BOOL", 1}, {"U8", 1},  {"F8_E5M2", 1}};
  const auto dtype = json.at("dtype").get<std::string>();
  if (!sizes.contains(dtype)) fail("{} has the unsupported dtype {}", quote(name), quote(dtype));
  const auto shape = json.at("shape").get<Shape>();
  const auto offsets = decode<Range>(json.at("data_offsets"));
  double bytes = sizes.at(dtype);
  for (const int64_t size : shape) bytes *= size < 0 ? -1e30 : static_cast<double>(size);
  if (offsets.begin < 0 || offsets.begin > offsets.end || offsets.end > data.size())
    fail("{} lies outside the file", quote(name));
  if (bytes != static_cast<double>(offsets.size())) fail("{} has a shape that does not match its bytes", quote(name));
  return {dtype, shape, {data.begin + offsets.begin, data.begin + offsets.end}};
}

}  // namespace

std::map<std::string, SafetensorsEntry> read_safetensors_header(const fs::path& path) {
  const File file(path, O_RDONLY);
  const auto size = static_cast<int64_t>(fs::file_size(path));
  uint64_t length = 0;
  file.read_at(&length, sizeof length, 0);
  constexpr uint64_t longest_header = 100'000'000;
  if (length > longest_header || std::cmp_greater(length + sizeof length, size))
    fail("its header is longer than the file");
  std::string text(length, '\0');
  file.read_at(text.data(), length, sizeof length);
  const Range data{static_cast<int64_t>(length + sizeof length), size};
  // Sorted keys: a header can have thousands, and the ordered kind finds each by a linear search.
  const nlohmann::json header = nlohmann::json::parse(text);
  std::map<std::string, SafetensorsEntry> entries;
  for (const auto& [name, entry] : header.get_ref<const nlohmann::json::object_t&>()) {
    if (name != "__metadata__") entries.emplace(name, parse_entry(name, entry, data));
  }
  return entries;
}

}  // namespace isograd
