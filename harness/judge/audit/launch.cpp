#include "harness/judge/audit/launch.hpp"

#include <ranges>

#include "harness/judge/tolerance.hpp"

namespace isograd::judge::audit {
namespace {

/// Ranks whose first records have not come by then write them to another host.
constexpr double joining_seconds = 5;
/// A step is judged without the ranks that are further behind.
constexpr double longest_wait = 60;
constexpr size_t most_pending = 512;

Finding gap(bool is_warning, const Sighting& seen, const std::string& message) {
  Finding finding = finding_of(seen, "{}", message);
  finding.warning = is_warning;
  return finding;
}

std::optional<double> lr_of(const Records& records) {
  const std::vector<Json>& groups = records.begin()->second.groups;
  const Json lr = groups.empty() ? Json() : groups.front().value("lr", Json());
  return lr.is_number() ? std::optional(lr.get<double>()) : std::nullopt;
}

/// Those that ranks share count once.
double samples_in(const Records& records) {
  std::set<std::vector<int64_t>> seen;
  double samples = 0;
  for (const auto& [rank, record] : records)
    samples += seen.insert(record.inputs).second ? static_cast<double>(record.samples) : 0;
  return samples;
}

Finding loader_restarts(int step) {
  return finding_of({Code::LoaderRestarts, step},
                    "the job was saved in the middle of an epoch, but its loader starts that epoch again, so it trains "
                    "on those samples twice. Save the loader's position, or skip the batches that it has given.");
}

}  // namespace

Launch::Launch(const Sender& sender, int number, int first_step, bool continues, double now)
    : first_(sender),
      context_(number == 0 ? "" : fmt::format("in launch {}, ", number + 1)),
      first_step_(first_step),
      continues_(continues),
      started_(now) {}

bool Launch::has(const Sender& sender) const {
  return ranks_.contains(sender.rank) && ranks_.at(sender.rank).process == sender.process;
}

bool Launch::has_room_for(const Sender& sender) const {
  return sender.launch == first_.launch && sender.world_size == first_.world_size && !ranks_.contains(sender.rank);
}

int Launch::steps() const {
  return ranks_.empty() ? 0 : std::ranges::max(ranks_ | std::views::values, {}, &Rank::progress).progress;
}

void Launch::take_epoch(int rank, const EpochRecord& epoch, Book& book) {
  std::map<std::string, EpochRecord>& known = ranks_.at(rank).epochs;
  if (rank == ranks_.begin()->first) order_ = epoch.order;
  if (!epoch.order) return;
  if (resumed_ && known.empty() && resumed_->is_mid_epoch && resumed_->order == epoch.order && epoch.passed <= 1)
    book.report("resume", loader_restarts(epoch.step));
  const EpochRecord earlier = std::exchange(known[epoch.loader], epoch);
  if (!earlier.order || earlier.step == epoch.step) return;
  book.score("data", 0, epoch.step);
  if (earlier.order != epoch.order) return;
  book.report("data",
              finding_of({Code::OrderRepeats, epoch.step, {rank}},
                         "the sampler shuffles, but the epoch from step {} has the order of that from step {}, so "
                         "every epoch has the same batches. Call sampler.set_epoch(epoch) before each.",
                         epoch.step, earlier.step));
}

void Launch::take_record(const Sender& sender, const Json& record, double now, Job& job) {
  Rank& rank = ranks_.at(sender.rank);
  const auto kind = record.at("kind").get<std::string>();
  const int step = record.at("step").get<int>();
  const auto pending = [&]() -> Pending& { return pending_.try_emplace(step, now).first->second; };
  if (kind == "check") {
    costs_.describe(sender, pending().checks[sender.rank] = decode<StepRecord>(record));
    rank.progress = std::max(rank.progress, step + 1);
  } else if (kind == "save" || kind == "load") {
    StateRecord& known = (kind == "save" ? pending().saves : pending().loads)[sender.rank];
    if (known.pieces.empty()) known = decode<StateRecord>(record);
  } else if (kind == "epoch") {
    pending().epochs.emplace_back(sender.rank, decode<EpochRecord>(record));
  } else if (kind == "pulse") {
    const auto pulse = decode<Pulse>(record);
    costs_.add(sender.rank, pulse);
    job.timeline.add(first_step_ + step - 1, pulse);
    rank.progress = std::max(rank.progress, step);
  } else {
    rank.has_ended = true;
    rank.progress = std::max(rank.progress, step);
    if (kind != "broken") return;
    rank.has_lost_records = true;
    Finding finding =
        gap(false, {Code::NotChecked, step, {sender.rank}},
            fmt::format("isograd's hooks failed on rank {}, so it is not checked from step {} on. Training went on.",
                        sender.rank, step));
    finding.details = trim(record.at("why").get<std::string>());
    job.book.add(std::move(finding));
  }
}

void Launch::take(const Sender& sender, const Json& records, double now, Job& job) {
  job.book.context = context_;
  Rank& rank = ranks_.try_emplace(sender.rank, sender.process).first->second;
  const int before = rank.progress;
  const bool has_gap = std::exchange(rank.next_number, sender.number + 1) != sender.number;
  for (const Json& record : records) take_record(sender, record, now, job);
  if (rank.progress > 4) trains_since_ = trains_since_.value_or(now);
  rank.heard_at = now;
  if (!has_gap) return;
  lost_since_ = before;
  rank.has_lost_records = true;
  job.saves.has_others = true;
  job.book.add(
      gap(true, {Code::NotChecked, before, {sender.rank}},
          fmt::format("records of rank {} were lost between steps {} and {}, so those are not all checked. The disk "
                      "was full, or the judge was behind.",
                      sender.rank, before, rank.progress)));
}

std::vector<int> Launch::idle_ranks(double now, bool is_over) const {
  constexpr double patience = 30;
  std::vector<int> idle;
  for (const auto& [number, rank] : ranks_) {
    const bool is_late = trains_since_ && (is_over || rank.has_ended || now - *trains_since_ > patience);
    if (is_late && rank.progress == 0 && !rank.has_lost_records) idle.push_back(number);
  }
  return idle;
}

void Launch::judge_states(int step, const Pending& pending, Job& job) {
  Book& book = job.book;
  Save* saved = pending.saves.empty() ? nullptr : job.saves.add(step, pending.saves);
  const std::optional<double> lr = pending.checks.empty() ? std::nullopt : lr_of(pending.checks);
  if (saved != nullptr) std::tie(saved->order, saved->opening, saved->next_lr) = std::tie(order_, opening_, lr);
  if (pending.loads.empty()) return;
  past_.counts.clear();
  const bool continues = std::exchange(continues_, false);
  const Save* loaded = job.saves.check_load(step, pending.loads, continues, book);
  if (loaded == nullptr || !continues) return;
  resumed_ = *loaded;
  if (lr && loaded->next_lr && std::abs(*lr - *loaded->next_lr) > 1e-6 * *lr) {
    book.report("resume",
                gap(true, {Code::ResumeMismatch, step},
                    fmt::format("the learning rate is {:g} after the load, and was {:g} after the save. Unless "
                                "that is meant, save and load the schedule too.",
                                *lr, *loaded->next_lr)));
  }
  if (loaded->is_mid_epoch && !loaded->opening.empty() && !pending.checks.empty() &&
      pending.checks.begin()->second.inputs == loaded->opening)
    book.report("resume", loader_restarts(step));
}

void Launch::judge_step(int index, const Records& records, size_t training, Job& job) {
  const bool has_all_here = records.size() >= training;
  const bool is_taken = std::ranges::all_of(records, [](const auto& entry) { return entry.second.is_taken; });
  Step step{index,
            records,
            first_.world_size,
            has_all_here && !is_partial(),
            layout_,
            layout_.spread(records, has_all_here && is_taken)};
  for (const auto& [rank, record] : records) step.working_eps = std::max(step.working_eps, eps_of(record.precision));
  Book& book = job.book;
  // What follows from NaN, from skips or from copies that differ would only bury its cause.
  const bool is_finite = check_finite(step, book) && !book.has(Code::NonFinite);
  const bool agree = check_skips(step, book);
  check_optimizers(step, book);
  if (is_finite) {
    check_updates(step, past_, book);
    check_devices(step, book);
    const bool is_sound = agree && check_replicas(step, past_, book) && is_taken && !step.any(&StepRecord::is_skipped);
    // Ranks that each compute a gradient no longer agree on it once a wrong clipping has parted their weights.
    const bool are_parted = book.has(Code::ClipNorm) && layout_.is_cut_by_hand();
    if (is_sound && !are_parted && check_reduction(step, past_, book)) check_clipping(step, book);
    check_data(step, past_, book);
  }
  job.timeline.add(first_step_ + index, book.take_shares());
  job.checked_steps += int{has_all_here};
  if (has_all_here && index >= lost_since_) lost_since_.reset();
  if (opening_.empty()) opening_ = step.first().inputs;
  if (const double samples = samples_in(records); step.has_all && samples > samples_.value_or(0)) samples_ = samples;
  facts_ = step.first();
}

void Launch::note_gaps(Book& book) const {
  if (std::ssize(ranks_) < first_.started) {
    book.add(gap(false, {Code::NotChecked},
                 fmt::format("the command started {} or more, but only {} wrote to this folder. All hosts must see it, "
                             "and all ranks must keep PYTHONPATH and ISOGRAD_AUDIT.",
                             count_of(first_.started.value_or(0), "rank"), ranks_.size())));
  }
  if (lost_since_) {
    book.add(gap(false, {Code::NotChecked, lost_since_},
                 fmt::format("records were lost, and no step from {} on is checked on all ranks.", *lost_since_)));
  }
  const double last_heard = std::ranges::max(ranks_ | std::views::values, {}, &Rank::heard_at).heard_at;
  std::vector<int> cut_short;
  int step = steps();
  bool have_others_gone_on = false;
  for (const auto& [number, rank] : ranks_) {
    if (rank.has_ended) continue;
    cut_short.push_back(number);
    step = std::min(step, rank.progress);
    have_others_gone_on |=
        rank.progress > 0 && rank.progress + 1 < steps() && last_heard - rank.heard_at > longest_wait;
  }
  if (!cut_short.empty()) {
    book.add(
        gap(!have_others_gone_on, {Code::NotChecked, step, cut_short},
            fmt::format("the records of {} stop at step {} with no word of an end, so any later steps are not checked.",
                        numbered("rank", cut_short), step)));
  }
}

void Launch::judge(double now, bool is_over, Job& job) {
  job.book.context = context_;
  if (is_partial() && !is_over && now - started_ < joining_seconds) return;
  const std::vector<int> idle = idle_ranks(now, is_over);
  int passed = std::numeric_limits<int>::max();
  for (const auto& [number, rank] : ranks_) {
    if (!is_over && !rank.has_ended && !contains(idle, number)) passed = std::min(passed, rank.progress);
  }
  while (!pending_.empty()) {
    const auto& [step, pending] = *pending_.begin();
    if (step >= passed && pending_.size() < most_pending && (now - pending.since < longest_wait || step >= steps()))
      break;
    judge_states(step, pending, job);
    if (!pending.checks.empty()) judge_step(step, pending.checks, ranks_.size() - idle.size(), job);
    for (const auto& [rank, epoch] : pending.epochs) take_epoch(rank, epoch, job.book);
    pending_.erase(pending_.begin());
  }
  if (!idle.empty()) {
    job.book.report(
        "cost",
        finding_of({Code::IdleRanks, {}, idle},
                   "{} of {} made no step while the others trained. The parallel setting probably has no effect there.",
                   numbered("rank", idle), first_.world_size));
  }
  costs_.check(layout_, !is_partial() && job.checked_steps > 0, job.book);
  if (is_over) note_gaps(job.book);
}

void Launch::describe(CaseResult& result, AuditResult& audit) const {
  result.world_size = first_.world_size;
  audit.reduction_factor = past_.factor;
  audit.is_partial = is_partial();
  costs_.add_figures(result.verdict, audit);
  result.verdict.metrics.samples_per_step = samples_;
  if (!facts_) return;
  Strings axes = facts_->degrees.empty() ? Strings{} : Strings{facts_->layout};
  if (layout_.stages() > 1 && facts_->layout.find("pp=") == std::string::npos)
    axes.push_back(fmt::format("pp={}", layout_.stages()));
  result.layout = axes.empty() ? (first_.world_size == 1 ? "single" : facts_->layout) : join(axes, ",");
  result.precision = facts_->precision;
  result.device = split(facts_->device, ':').front();
  result.backend = facts_->backend;
}

}  // namespace isograd::judge::audit
