// All that the core asks of the operating system, and so all that differs between systems.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace forerun {

// Address space for equal slots, which take no memory until they are used.
class Reservation {
 public:
  Reservation(int slots, size_t slot_bytes);  // throws std::bad_alloc
  ~Reservation();
  Reservation(const Reservation&) = delete;

  uint8_t* slot(int index) const { return start_ + index * slot_bytes_; }

  // Must come before a slot is read or written. Windows promises the memory at this point, and
  // std::bad_alloc says that it has none. Other systems find it when it is first written.
  void commit(int index) {
    if (!committed_.empty() && !committed_[index].load(std::memory_order_acquire)) charge(index);
  }
  // Gives the slot's memory back, and loses what it held. It may be committed again.
  void release(int index);

 private:
  void charge(int index);

  const size_t slot_bytes_, bytes_;
  uint8_t* start_;
  std::vector<std::atomic<bool>> committed_;  // for each slot; empty where nothing is committed
  [[maybe_unused]] bool has_holes_ = false;
};

// Differs in a forked child, which has none of its parent's threads.
int64_t process_id();

// Sleeps while the value is `seen`, until it is woken. It may also return for no reason.
void sleep_while(const std::atomic<int>& value, int seen);
void wake_all(std::atomic<int>& value);
// Lets another thread that is ready have this core. It never waits for a timer.
void yield_core();
// Called by a new thread, number `thread` of `threads`, so that together they reach every core.
void spread_thread(int thread, int threads);

// While it lives, this thread rounds to nearest and keeps subnormal numbers. Other code in the
// process may have changed that: PyTorch's set_flush_denormal, or a library built with fast-math.
class StandardFloats {
 public:
  StandardFloats();
  ~StandardFloats();
  StandardFloats(const StandardFloats&) = delete;

 private:
  const uint32_t mode_;  // the thread's own
};

// Whether an Arm processor has the 8-bit dot product instructions.
bool has_arm_dot_product();

// Whether the system claims not to save AVX-512's registers until a thread has used them.
#ifdef __APPLE__
constexpr bool kSavesAvx512OnFirstUse = true;
#else
constexpr bool kSavesAvx512OnFirstUse = false;
#endif

}  // namespace forerun
