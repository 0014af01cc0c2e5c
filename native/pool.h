// Threads that share out numbered tasks.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

namespace forerun {

// Each thread starts on its own run of tasks, so that it reads memory in one stream, and then takes
// what others have left. A job is over when its tasks are done, not when every thread has turned
// up: a thread that the system has put aside holds nobody back. One caller at a time.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int size() const { return size_; }

  // Calls task(index, thread) for each index below `count`. Tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    if (count == 1 || size_ == 1) {
      for (int index = 0; index < count; ++index) task(index, 0);
    } else if (count > 0) {
      share(count, &task, [](const void* erased, int index, int thread) {
        (*static_cast<const Task*>(erased))(index, thread);
      });
    }
  }

 private:
  using Call = void (*)(const void* task, int index, int thread);

  struct alignas(128) Run {
    std::atomic<uint64_t> bounds{0};  // the next task in the low half, the end in the high half
  };

  void share(int count, const void* task, Call call);
  int claim(int owner, bool from_front);
  void drain(int thread);
  void work(int thread);
  void stop();

  const int size_;
  const pid_t process_;
  std::vector<Run> runs_;
  std::unique_ptr<std::vector<std::thread>> workers_;
  // Read only after claiming a task, which proves that the job is still going.
  const void* task_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> job_{0};
  alignas(128) std::atomic<int> unfinished_{0};
};

}  // namespace forerun
