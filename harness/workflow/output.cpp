#include "harness/workflow/output.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "harness/support/error.hpp"
#include "harness/support/hash.hpp"
#include "harness/support/secrets.hpp"
#include "harness/support/system.hpp"
#include "harness/telemetry/launchers.hpp"

namespace isograd {

OutputArguments for_this_task(OutputArguments output) {
  const Variables variables = all_variables();
  const std::optional<Launched> task = launched_as(variables, /*torchrun_first=*/false);
  if (task && task->world_size > 1 && !output.out.empty()) output.out += fmt::format("/task-{}", task->rank);
  return output;
}

void require_free(const OutputArguments& output, const Strings& files) {
  for (const std::string& file : files) {
    std::error_code ignored;
    if (output.out.empty() || output.overwrite || !fs::exists(fs::path(output.out) / file, ignored)) continue;
    refuse("--out {} already holds a report, {}, which would be replaced; choose another folder, or add --overwrite",
           quote(output.out), file);
  }
}

RunFolder::RunFolder(const OutputArguments& output)
    : path_(make_folder(output.out)), lock_(path_ / ".isograd.lock", O_RDWR | O_CREAT) {
  if (flock(lock_.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    refuse("another run is writing to {}; give each run and each shard an --out of its own", quote(path_.string()));
  // Another run may have come and gone since this one first looked.
  require_free(output);
  // If this run is killed, an earlier one's page must not pass for its own.
  for (const char* file : {"report.html", "report.md", "report.xml"}) fs::remove(path_ / file);
}

RunFolder::~RunFolder() {
  std::error_code ignored;
  fs::remove(path_ / ".isograd.lock", ignored);
}

fs::path make_folder(const std::string& asked) {
  const std::string stem = time_now("runs/%Y%m%d-%H%M%S", /*local=*/true);
  fs::path out = asked.empty() ? stem : asked;
  std::error_code error;
  for (int attempt = 2; !fs::create_directories(out, error) && !error && asked.empty(); ++attempt)
    out = fmt::format("{}-{}", stem, attempt);
  if (!error && access(out.c_str(), W_OK) != 0) error = {errno, std::generic_category()};
  if (error)
    refuse("the folder {} cannot be written ({}); choose another with --out", quote(out.string()), error.message());
  return out;
}

fs::path case_folder(const std::string& id) {
  std::string name = id.substr(0, 150);
  std::ranges::replace_if(
      name, [](unsigned char c) { return std::isalnum(c) == 0 && c != '.' && c != '-' && c != '_' && c != '+'; }, '_');
  if (name != id) name += fmt::format("-{:x}", hash_text(id));
  return fs::path("cases") / name;
}

std::string command_line(const OutputArguments& output, Strings words) {
  const std::string& self = output.invoked_as;
  const bool is_on_path = self.find('/') == std::string::npos;
  words.insert(words.begin(), environment_variable("ISOGRAD_COMMAND")
                                  .value_or(is_on_path ? self : fs::absolute(self).lexically_normal().string()));
  return Secrets::own().shell_command(words);
}

}  // namespace isograd
