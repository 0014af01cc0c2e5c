#include "pool.h"

#include <unistd.h>

#include <chrono>

#include "support.h"

namespace forerun {
namespace {

constexpr int kSpinsBeforeYield = 256;
// Long enough to bridge the Python between two steps.
constexpr auto kPatience = std::chrono::milliseconds(1);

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
      std::this_thread::yield();
    } else {
      value.wait(seen, std::memory_order_acquire);
    }
  }
}

int checked_size(int threads) {
  require(threads >= 1, "a pool needs at least one thread");
  return threads;
}

}  // namespace

Pool::Pool(int threads)
    : size_(checked_size(threads)),
      process_(getpid()),
      runs_(threads),
      workers_(std::make_unique<std::vector<std::thread>>()) {
  try {
    for (int thread = 1; thread < threads; ++thread)
      workers_->emplace_back(&Pool::work, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() {
  if (getpid() == process_) {
    stop();
  } else {
    static_cast<void>(workers_.release());  // a forked child has no such threads to join
  }
}

void Pool::stop() {
  stopping_ = true;
  job_.fetch_add(1);
  job_.notify_all();
  for (std::thread& worker : *workers_) worker.join();
}

void Pool::share(int count, const void* task, Call call) {
  task_ = task;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < size_; ++thread) {
    const uint64_t first = uint64_t(count) * thread / size_;
    const uint64_t end = uint64_t(count) * (thread + 1) / size_;
    runs_[thread].bounds.store(first | end << 32, std::memory_order_release);
  }
  job_.fetch_add(1);
  job_.notify_all();
  drain(0);
  await(unfinished_, [](int left) { return left == 0; });
}

int Pool::claim(int owner, bool from_front) {
  std::atomic<uint64_t>& bounds = runs_[owner].bounds;
  uint64_t seen = bounds.load(std::memory_order_relaxed);
  for (;;) {
    const uint32_t next = uint32_t(seen), end = uint32_t(seen >> 32);
    if (next >= end) return -1;
    const uint64_t rest = from_front ? seen + 1 : seen - (uint64_t(1) << 32);
    if (bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire,
                                     std::memory_order_relaxed)) {
      return int(from_front ? next : end - 1);
    }
  }
}

void Pool::drain(int thread) {
  int done = 0;
  for (int offset = 0; offset < size_; ++offset) {
    for (int index; (index = claim((thread + offset) % size_, offset == 0)) >= 0; ++done) {
      call_(task_, index, thread);
    }
  }
  if (done && unfinished_.fetch_sub(done) == done && thread != 0) unfinished_.notify_all();
}

void Pool::work(int thread) {
  for (int last = 0;;) {
    last = await(job_, [last](int job) { return job != last; });
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace forerun
