#include "harness/trace/safetensors.hpp"

#include <fcntl.h>

#include <array>

#include "harness/support/error.hpp"
#include "harness/support/safetensors.hpp"
#include "harness/trace/manifest.hpp"

namespace isograd::trace {
namespace {

struct Dtype {
  const char* name;
  at::ScalarType type;
};

constexpr std::array<Dtype, 8> dtypes = {{{"F64", at::kDouble},
                                          {"F32", at::kFloat},
                                          {"BF16", at::kBFloat16},
                                          {"F16", at::kHalf},
                                          {"F8_E4M3", at::kFloat8_e4m3fn},
                                          {"F8_E5M2", at::kFloat8_e5m2},
                                          {"I64", at::kLong},
                                          {"BOOL", at::kBool}}};

}  // namespace

void write_safetensors(const fs::path& path, const NamedTensors& tensors) {
  write_safetensors(path, tensors, [&](size_t index) { return tensors[index].second; });
}

void write_safetensors(const fs::path& path, const NamedTensors& blanks,
                       const std::function<at::Tensor(size_t)>& make) {
  Json header = Json::object();
  size_t offset = 0;
  for (const auto& [name, tensor] : blanks) {
    const auto* dtype = std::ranges::find(dtypes, tensor.scalar_type(), &Dtype::type);
    if (dtype == dtypes.end()) fail("cannot write {} as {}", name, at::toString(tensor.scalar_type()));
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
  for (size_t index = 0; index < blanks.size(); ++index) {
    const at::Tensor host = make(index).cpu().contiguous();
    file.write(host.data_ptr(), host.nbytes());
  }
}

SafetensorsFile::SafetensorsFile(fs::path path) : path_(std::move(path)) {
  try {
    for (const auto& [name, entry] : read_safetensors_header(path_)) {
      const auto* dtype = std::ranges::find(dtypes, entry.dtype, &Dtype::name);
      if (dtype == dtypes.end()) fail("{} has the unsupported dtype {}", quote(name), quote(entry.dtype));
      entries_.emplace(name, Entry{dtype->type, entry.shape, entry.bytes});
    }
  } catch (const std::exception& error) {
    throw Damaged("{} cannot be read: {}", printable((path_.parent_path().filename() / path_.filename()).string()),
                  printable(error.what()));
  }
}

const SafetensorsFile::Entry* SafetensorsFile::find(const std::string& name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : &found->second;
}

const SafetensorsFile::Entry& SafetensorsFile::require(const std::string& name) const {
  const Entry* entry = find(name);
  if (entry == nullptr) throw Damaged("{} has no tensor {}", printable(path_.filename().string()), quote(name));
  return *entry;
}

at::Tensor SafetensorsFile::read(const std::string& name) const {
  const Shape& shape = require(name).shape;
  return read(name, {0, elements(shape)}).view(shape);
}

at::Tensor SafetensorsFile::read(const std::string& name, Range part) const {
  const Entry& entry = require(name);
  at::Tensor values = at::empty({part.size()}, entry.dtype);
  File(path_, O_RDONLY)
      .read_at(values.data_ptr(), values.nbytes(), entry.bytes.begin + part.begin * values.element_size());
  return values;
}

uint32_t SafetensorsFile::digest(const std::string& name) const {
  const Range bytes = require(name).bytes;
  return file_crc32(path_, bytes.begin, bytes.size());
}

}  // namespace isograd::trace
