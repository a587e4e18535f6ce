#include "reports/model/report_file.hpp"

#include <fcntl.h>

#include <system_error>

#include "harness/support/secrets.hpp"

namespace isograd {
namespace {

/// Indented, but with each list of numbers on one line.
void lay_out(const Json& json, size_t depth, std::string& out) {
  const bool flat = !json.is_structured() || json.empty() || (json.is_array() && !json.front().is_structured());
  if (flat) {
    out += dump(json);
    return;
  }
  out += json.is_object() ? '{' : '[';
  const char* separator = "\n";
  for (const auto& item : json.items()) {
    out += std::exchange(separator, ",\n") + std::string(depth + 1, ' ');
    if (json.is_object()) out += dump(item.key()) + ": ";
    lay_out(item.value(), depth + 1, out);
  }
  out += '\n' + std::string(depth, ' ') + (json.is_object() ? '}' : ']');
}

/// Wherever a user's words or a rank's output can be.
void hide_secrets(CaseResult& result) {
  const Secrets& secrets = Secrets::own();
  if (secrets.empty()) return;
  secrets.hide_in(result.config);
  for (Check& check : result.verdict.checks) check.note = secrets.hide(check.note);
  for (Finding& finding : result.verdict.findings) {
    finding.message = secrets.hide(finding.message);
    finding.details = secrets.hide(finding.details);
  }
}

}  // namespace

ReportFile::ReportFile(fs::path path, Json head, int selected)
    : path_(std::move(path)),
      reserve_(path_.parent_path() / ".report-reserve"),
      head_(std::move(head)),
      selected_(selected) {
  head_["environment"]["transports"] = Json::array();
  Secrets::own().hide_in(head_["environment"]["variables"]);
  Secrets::own().hide_in(head_["suite"]);
}

ReportFile::~ReportFile() { drop_reserve(); }

void ReportFile::drop_reserve() const {
  std::error_code ignored;
  fs::remove(reserve_, ignored);
}

const CaseResult& ReportFile::add(size_t position, CaseResult result) {
  Json& used = head_["environment"]["transports"];
  for (const std::string& transport : result.transports) {
    if (!contains(used, Json(transport))) used.push_back(transport);
  }
  std::sort(used.begin(), used.end());
  hide_secrets(result);
  std::string json;
  lay_out(encode(result), 2, json);
  return cases_.insert_or_assign(position, std::pair(std::move(result), std::move(json))).first->second.first;
}

std::vector<const CaseResult*> ReportFile::cases() const {
  std::vector<const CaseResult*> results;
  results.reserve(cases_.size());
  for (const auto& [position, entry] : cases_) results.push_back(&entry.first);
  return results;
}

Summary ReportFile::summary() const {
  Summary summary = Summary::of(cases(), selected_);
  if (summary.finished < selected_) summary.stopped = stopped_;
  summary.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - started_).count();
  summary.load = load_;
  return summary;
}

std::string ReportFile::text() const {
  Json head = {{"schema_version", report_schema_version}};
  head.update(head_);
  head["summary"] = encode(summary());
  std::string out;
  lay_out(head, 0, out);
  out.resize(out.size() - 2);
  out += ",\n \"cases\": [";
  const char* separator = "\n  ";
  for (const auto& [position, entry] : cases_) out += std::exchange(separator, ",\n  ") + entry.second;
  return out + "\n ]\n}\n";
}

std::string ReportFile::reason_for(const std::exception& error) {
  return is_disk_full(error) ? "the disk is full" : printable(Secrets::own().hide(error.what()));
}

void ReportFile::save() {
  try {
    const std::string now = text();
    write_atomically(path_, now, Durability::Machine);
    // Room for one more copy of the report, with the cases that are still being judged.
    constexpr size_t margin = 1 << 20;
    if (!stopped()) File(reserve_, O_WRONLY | O_CREAT).reserve(now.size() + margin);
  } catch (const std::system_error& error) {
    if (!is_disk_full(error)) throw;
    stop(error);
    drop_reserve();
    write_atomically(path_, text(), Durability::Machine);
  }
}

}  // namespace isograd
