#include "harness/protocol/flight_record.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "harness/support/error.hpp"

namespace isograd {

void FlightRecord::begin_case() {
  activity = Activity::Computing;
  step = -1;
  on_device = 0;
  call_count = 0;
  groups = {};
  ++progress;
}

FlightRecord::GroupCount& FlightRecord::join(uint64_t group) {
  for (GroupCount& entry : groups) {
    if (entry.group == 0) entry.group = group;
    if (entry.group == group) return entry;
  }
  fail("a case has more than {} groups", groups.size());
}

int64_t FlightRecord::add(RecordedCall call) {
  call.sequence = ++join(call.group).issued;
  calls.at(call_count % kept_calls) = call;
  ++progress;
  return call_count++;
}

std::optional<int64_t> FlightRecord::issued_on(uint64_t group) const {
  const auto* entry = std::ranges::find(groups, group, &GroupCount::group);
  return entry == groups.end() ? std::nullopt : std::optional(entry->issued);
}

const RecordedCall* FlightRecord::call(int64_t number) const {
  const bool kept = !moving && number >= 0 && number < call_count && number >= call_count - kept_calls;
  return kept ? &calls.at(number % kept_calls) : nullptr;
}

std::vector<RecordedCall> FlightRecord::latest_calls() const {
  std::vector<RecordedCall> latest;
  for (int64_t number = std::max<int64_t>(0, call_count - kept_calls); number < call_count && !moving; ++number)
    latest.push_back(*call(number));
  return latest;
}

MappedRecord::MappedRecord(const fs::path& path, Mode mode) {
  if (mode == Mode::Create) {
    // Written out in full, since a store into a hole on a full disk would be a SIGBUS.
    write_atomically(path, std::string(sizeof(FlightRecord), '\0'));
  }
  const File file(path, O_RDWR);
  void* memory = mmap(nullptr, sizeof(FlightRecord), PROT_READ | PROT_WRITE, MAP_SHARED, file.descriptor(), 0);
  if (memory == MAP_FAILED) fail("cannot map {}: {}", path.string(), std::strerror(errno));
  record_ = static_cast<FlightRecord*>(memory);
  if (mode == Mode::Create) *record_ = {};
}

MappedRecord::~MappedRecord() { munmap(record_, sizeof(FlightRecord)); }

std::optional<FlightRecord> read_record(const fs::path& path) {
  if (!fs::exists(path)) return std::nullopt;
  FlightRecord record;
  File(path, O_RDONLY).read_at(&record, sizeof record, 0);
  return record;
}

}  // namespace isograd
