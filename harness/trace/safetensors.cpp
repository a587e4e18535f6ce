#include "harness/trace/safetensors.hpp"

#include <fcntl.h>

#include <array>
#include <bit>

#include "harness/support/error.hpp"
#include "harness/trace/manifest.hpp"

namespace isograd::trace {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

struct Dtype {
  const char* name;
  at::ScalarType type;
};

constexpr std::array<Dtype, 6> dtypes = {{{"F64", at::kDouble},
                                          {"F32", at::kFloat},
                                          {"BF16", at::kBFloat16},
                                          {"F16", at::kHalf},
                                          {"I64", at::kLong},
                                          {"BOOL", at::kBool}}};

SafetensorsFile::Entry parse_entry(const std::string& name, const Json& json, Range data) {
  const auto type_name = json.at("dtype").get<std::string>();
  const auto* dtype = std::ranges::find_if(dtypes, [&](const Dtype& d) { return d.name == type_name; });
  if (dtype == dtypes.end()) fail(quote(name), " has the unsupported dtype ", quote(type_name));
  const auto shape = json.at("shape").get<Shape>();
  const auto offsets = decode<Range>(json.at("data_offsets"));
  auto bytes = static_cast<double>(c10::elementSize(dtype->type));
  for (const int64_t size : shape) bytes *= size < 0 ? -1e30 : static_cast<double>(size);
  if (offsets.begin < 0 || offsets.begin > offsets.end || offsets.end > data.size())
    fail(quote(name), " lies outside the file");
  if (bytes != static_cast<double>(offsets.size())) fail(quote(name), " has a shape that does not match its bytes");
  return {dtype->type, shape, {data.begin + offsets.begin, data.begin + offsets.end}};
}

}  // namespace

void write_safetensors(const fs::path& path, const NamedTensors& tensors) {
  Json header = Json::object();
  size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const auto* dtype = std::ranges::find(dtypes, tensor.scalar_type(), &Dtype::type);
    if (dtype == dtypes.end()) fail("cannot write ", name, " as ", tensor.scalar_type());
    const size_t end = offset + tensor.nbytes();
    header[name] = {{"dtype", dtype->name}, {"shape", tensor.sizes().vec()}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = dump(header);
  text.resize(round_up(std::ssize(text), 8), ' ');
  const uint64_t length = text.size();
  File file(path, O_WRONLY | O_CREAT | O_TRUNC);
  file.write(&length, sizeof length);
  file.write(text.data(), text.size());
  for (const auto& [name, tensor] : tensors) {
    const at::Tensor host = tensor.cpu().contiguous();
    file.write(host.data_ptr(), host.nbytes());
  }
}

SafetensorsFile::SafetensorsFile(fs::path path) : path_(std::move(path)) {
  try {
    parse();
  } catch (const std::exception& error) {
    throw Damaged(cat(printable((path_.parent_path().filename() / path_.filename()).string()),
                      " cannot be read: ", printable(error.what())));
  }
}

void SafetensorsFile::parse() {
  const File file(path_, O_RDONLY);
  const auto size = static_cast<int64_t>(fs::file_size(path_));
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
  for (const auto& [name, entry] : header.get_ref<const nlohmann::json::object_t&>()) {
    if (name != "__metadata__") entries_.emplace(name, parse_entry(name, entry, data));
  }
}

const SafetensorsFile::Entry* SafetensorsFile::find(const std::string& name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : &found->second;
}

at::Tensor SafetensorsFile::read(const std::string& name) const {
  const Entry* entry = find(name);
  if (entry == nullptr) throw Damaged(cat(printable(path_.filename().string()), " has no tensor ", quote(name)));
  at::Tensor tensor = at::empty(entry->shape, entry->dtype);
  File(path_, O_RDONLY).read_at(tensor.data_ptr(), tensor.nbytes(), static_cast<size_t>(entry->bytes.begin));
  return tensor;
}

}  // namespace isograd::trace
