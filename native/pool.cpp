#include "pool.h"

#include <algorithm>

#include "support.h"

namespace forerun {
namespace {

constexpr int kSpinsBeforeYield = 256;
// Long enough to bridge the Python between two steps.
constexpr auto kPatience = std::chrono::milliseconds(1);
// How long a team keeps the pool while another waits. A long prefill then only halves the speed of
// another model's answer.
constexpr auto kLongestTurn = std::chrono::milliseconds(10);
// A run's bounds have this many bits for each of two task numbers, and the rest for a team's size.
constexpr int kTaskBits = 26;
constexpr int kMostTasks = (1 << kTaskBits) - 1, kMostThreads = (1 << (64 - 2 * kTaskBits)) - 1;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Returns the first value that `accept` likes. Spins, then gives way to others, then sleeps.
template <class Accept>
int await(const std::atomic<int>& value, Accept accept) {
  for (int spin = 0; spin < kSpinsBeforeYield; ++spin, relax()) {
    if (const int seen = value.load(std::memory_order_acquire); accept(seen)) return seen;
  }
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  for (;;) {
    const int seen = value.load(std::memory_order_acquire);
    if (accept(seen)) return seen;
    if (std::chrono::steady_clock::now() < deadline) {
      yield_core();
    } else {
      sleep_while(value, seen);
    }
  }
}

}  // namespace

Pool::Pool() : process_(process_id()), workers_(std::make_unique<std::vector<std::thread>>()) {}

Pool::~Pool() {
  if (process_id() == process_) {
    stop();
  } else {
    static_cast<void>(workers_.release());  // a forked child has no such threads to join
  }
}

void Pool::take_turn() {
  const int ticket = next_ticket_.fetch_add(1);
  for (int seen; (seen = serving_) != ticket;) sleep_while(serving_, seen);
}

void Pool::end_turn() {
  serving_.fetch_add(1);
  wake_all(serving_);
}

void Pool::fit_teams() {
  const size_t size = team_sizes_.empty() ? 1 : *team_sizes_.rbegin();
  if (size == workers_->size() + 1) return;
  stop();
  runs_ = std::vector<Run>(size);
  for (size_t thread = 1; thread < size; ++thread) {
    workers_->emplace_back(&Pool::work, this, int(thread));
  }
}

void Pool::stop() {
  stopping_ = true;
  active_ = 0;
  wake_all(active_);
  job_.fetch_add(1);
  wake_all(job_);
  for (std::thread& worker : *workers_) worker.join();
  workers_->clear();
  active_ = 1;
  stopping_ = false;
}

void Pool::share(int size, int count, const void* task, Call call) {
  task_ = task;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < size; ++thread) {
    const uint64_t first = uint64_t(count) * thread / size;
    const uint64_t end = uint64_t(count) * (thread + 1) / size;
    runs_[thread].bounds.store(first | end << kTaskBits | uint64_t(size) << 2 * kTaskBits,
                               std::memory_order_release);
  }
  if (active_ != size) {
    active_ = size;
    wake_all(active_);
  }
  job_.fetch_add(1);
  wake_all(job_);
  drain(0);
  await(unfinished_, [](int left) { return left == 0; });
}

int Pool::claim(int owner, int thread) {
  std::atomic<uint64_t>& bounds = runs_[owner].bounds;
  uint64_t seen = bounds.load(std::memory_order_relaxed);
  for (;;) {
    const int next = seen & kMostTasks, end = seen >> kTaskBits & kMostTasks;
    // A thread that comes late from a larger team's job must stay out of this one.
    if (next >= end || thread >= int(seen >> 2 * kTaskBits)) return -1;
    const bool from_front = owner == thread;
    const uint64_t rest = from_front ? seen + 1 : seen - (uint64_t(1) << kTaskBits);
    if (bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire,
                                     std::memory_order_relaxed)) {
      return from_front ? next : end - 1;
    }
  }
}

void Pool::drain(int thread) {
  const int size = active_.load(std::memory_order_relaxed);
  int done = 0;
  for (int offset = 0; offset < size; ++offset) {
    for (int index; (index = claim((thread + offset) % size, thread)) >= 0; ++done) {
      call_(task_, index, thread);
    }
  }
  if (done && unfinished_.fetch_sub(done) == done && thread != 0) wake_all(unfinished_);
}

void Pool::work(int thread) {
  const StandardFloats floats;  // a thread may inherit its maker's mode
  spread_thread(thread, int(runs_.size()));
  for (int last = 0;;) {
    for (int size; (size = active_) <= thread && !stopping_;) sleep_while(active_, size);
    last = await(job_, [&](int job) { return job != last || stopping_; });
    if (stopping_) return;
    drain(thread);
  }
}

Team::Team(Pool& pool, int size, bool yields) : pool_(pool), size_(size), yields_(yields) {
  require(1 <= size && size <= kMostThreads, "bad number of threads");
  if (size == 1) return;
  const Turn turn(*this);
  const auto entry = pool_.team_sizes_.insert(size);
  try {
    pool_.fit_teams();
  } catch (...) {
    pool_.team_sizes_.erase(entry);
    pool_.fit_teams();
    throw;
  }
}

Team::~Team() {
  if (size_ == 1 || process_id() != pool_.process_) return;
  const Turn turn(*this);
  pool_.team_sizes_.erase(pool_.team_sizes_.find(size_));
  try {
    pool_.fit_teams();
  } catch (const std::exception&) {
    // The remaining teams then run on fewer threads, which share out all the same tasks.
  }
}

void Team::take_turn() {
  pool_.take_turn();
  has_turn_ = true;
  turn_began_ = std::chrono::steady_clock::now();
}

void Team::end_turn() {
  has_turn_ = false;
  pool_.end_turn();
}

void Team::give_way() {
  if (pool_.others_wait() && std::chrono::steady_clock::now() - turn_began_ > kLongestTurn) {
    end_turn();
    take_turn();
  }
}

void Team::share(int count, const void* task, Pool::Call call) {
  require(count <= kMostTasks, "too many tasks");
  const Turn turn(*this);
  if (!yields_) {
    give_way();
    return pool_.share(size_, count, task, call);
  }
  struct Slice {
    const void* task;
    Pool::Call call;
    int first;
  } slice{task, call, 0};
  for (int length = 16 * size_; slice.first < count;) {
    give_way();
    const auto began = std::chrono::steady_clock::now();
    length = std::min(length, count - slice.first);
    pool_.share(size_, length, &slice, [](const void* erased, int index, int thread) {
      const Slice& part = *static_cast<const Slice*>(erased);
      part.call(part.task, part.first + index, thread);
    });
    slice.first += length;
    if (std::chrono::steady_clock::now() - began < kLongestTurn / 4) length *= 4;
  }
}

}  // namespace forerun
