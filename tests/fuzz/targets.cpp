#include "tests/fuzz/targets.hpp"

#include <unistd.h>

#include "harness/spec/suite.hpp"
#include "harness/support/error.hpp"
#include "harness/trace/pieces.hpp"

namespace isograd {
namespace {

void require_printable(const std::string& message) {
  if (printable(message) != message) fail("a message could drive a terminal: {}", printable(message));
}

bool layout(const std::string& input) {
  Layout parsed;
  try {
    parsed = parse_layout(input, input.find("-1") == std::string::npos ? std::nullopt : std::optional(8));
  } catch (const UsageError& error) {
    require_printable(error.what());
    return false;
  }
  const Layout again = parse_layout(parsed.text());
  if (again.text() != parsed.text() || again.world_size() != parsed.world_size())
    fail("a layout's text is another layout");
  return true;
}

bool suite(const std::string& input) {
  Suite parsed;
  try {
    parsed = parse_suite("fuzz", input, Json::object());
  } catch (const UsageError& error) {
    require_printable(error.what());
    if (!std::string_view(error.what()).starts_with("suite \"fuzz\": line "))
      fail("no line is named: {}", error.what());
    return false;
  }
  // The ranks get a case as its config.
  const Case& c = parsed.cases.back();
  if (resolve_case(c.config).id != c.id) fail("a case's config is another case");
  return true;
}

struct Folder {
  Folder() { fs::create_directories(path); }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  fs::path path = fs::temp_directory_path() / fmt::format("isograd-fuzz-{}", getpid());
};

void read_tensors(const fs::path& folder) {
  const trace::PieceReader reader(folder, 1);
  for (const auto& [key, entry] : reader.entries()) {
    // The judge knows the model, and asks for its shapes.
    reader.require_whole(key, {2, 3}, reader.dtype(key));
    reader.assemble(key);
    for (const trace::Part& part : entry.parts) reader.digest_of(key, part.holders.back());
  }
}

/// The lines are trace.json, a manifest, and a safetensors file's header and data.
bool trace_files(const std::string& input) {
  static const Folder folder;
  std::vector<std::string> lines = split(input, '\n');
  lines.resize(4);
  const uint64_t length = lines[2].size() + static_cast<uint64_t>(lines[3].starts_with('+')) * lines[3].size() * 2;
  write_atomically(trace::header_path(folder.path), lines[0]);
  write_atomically(folder.path / "rank-0.json", lines[1]);
  write_atomically(folder.path / "rank-0.safetensors",
                   std::string(reinterpret_cast<const char*>(&length), 8) + lines[2] + lines[3]);
  try {
    trace::read_header(folder.path);
    read_tensors(folder.path);
    return true;
  } catch (const trace::Damaged& error) {
    require_printable(error.what());
    return false;
  }
}

std::vector<std::string> suite_seeds() {
  return {R"({"description": "é", "show": ["Speed"], "defaults": {"model": "gpt2-tiny", "lr": "1e-3"}, // comment
"cases": [{"layout": "fsdp=-1,tp=2", "world": 4, "freeze": ["embed.*"], "expect": {"status": "fail", "reason": "x"},},
{"matrix": {"seed": [1, "2"], "v": [{}, {"precision": "BF16"}]}, "exclude": [{"seed": 2}] /* one */}]})",
          R"({"cases": [{"layout": "pp=2", "resume_from": "ddp=2", "resume_step": 1, "hidden": 32, "heads": 4, "ffn": 8,
"batch": 16, "optimizer": "sgd", "name": "a"}, {"engine": "pytorch", "compile": true, "inject": "leak"}]})"};
}

std::string trace_seed() {
  return R"({"format":"isograd-trace","version":1,"case":{}}
{"rank":0,"step":0,"loss_sum":1.5,"loss_tokens":4,"tokens":4,"rows":[[0,2]],"pieces":[)"
         R"({"kind":"parameter","name":"w","shape":[2,3],"offset":[0,0],"extent":[2,3],"range":[0,6]},)"
         R"({"kind":"parameter","name":"w","shape":[2,3],"offset":[0,0],"extent":[2,3],"range":[0,6],"crc32":7}]}
{"__metadata__":{},"parameter/w":{"dtype":"F32","shape":[6],"data_offsets":[0,24]}}
abcdabcdabcdabcdabcdabcd)";
}

}  // namespace

const std::vector<FuzzTarget>& fuzz_targets() {
  static const std::vector<FuzzTarget> targets = {{"layout",
                                                   layout,
                                                   {"pp=2,ddp=2,zero=1,schedule=interleaved,chunks=2,order=dp-pp",
                                                    "HSDP = 2 x 2; tp=2 sp=on", "fsdp=4,wrap=size:1000,accumulate=2"}},
                                                  {"suite", suite, suite_seeds()},
                                                  {"trace", trace_files, {trace_seed()}}};
  return targets;
}

}  // namespace isograd
