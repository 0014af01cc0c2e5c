// The process's compute threads, which share out numbered tasks.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "system.h"

namespace forerun {

// It has as many threads as its largest team needs. Teams take turns on them, so that several
// models never ask for more cores than one of them was given.
//
// Each thread starts on its own run of tasks, so that it reads memory in order, and then takes what
// others have left. A job is over when its tasks are done, even if a thread never turned up for it.
class Pool {
 public:
  Pool();
  ~Pool();

 private:
  friend class Team;
  using Call = void (*)(const void* task, int index, int thread);

  struct alignas(128) Run {
    std::atomic<uint64_t> bounds{0};  // the next task, the end, and the size of the job's team
  };

  // Turns are served in the order in which they were asked for.
  void take_turn();
  void end_turn();
  bool others_wait() const { return unsigned(next_ticket_) - unsigned(serving_) > 1; }

  // Only the holder of the turn may call these.
  void fit_teams();
  void share(int size, int count, const void* task, Call call);

  int claim(int owner, int thread);
  void drain(int thread);
  void work(int thread);
  void stop();

  const int64_t process_;
  std::multiset<int> team_sizes_;
  std::vector<Run> runs_;
  std::unique_ptr<std::vector<std::thread>> workers_;  // worker i is thread i + 1
  // Read only after claiming a task, which proves that the job is still going.
  const void* task_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false};
  std::atomic<int> active_{1};  // the size of the last job's team; threads beyond it sleep
  alignas(128) std::atomic<int> job_{0};
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<int> next_ticket_{0}, serving_{0};  // both wrap around
};

// The calling thread and `size - 1` of the pool's. One caller at a time.
class Team {
 public:
  // A team that `yields` cuts each job into slices of a few milliseconds, and may hand over the
  // pool between them. It is for jobs that can take far longer than a turn.
  Team(Pool& pool, int size, bool yields = false);
  ~Team();
  Team(const Team&) = delete;

  int size() const { return size_; }

  // Keeps the pool from one job to the next. It is handed over in between only if another team has
  // been waiting and this one has had its time. A team of one needs no turn.
  class Turn {
   public:
    explicit Turn(Team& team) : team_(team), outermost_(team.size_ > 1 && !team.has_turn_) {
      if (outermost_) team_.take_turn();
    }
    ~Turn() {
      if (outermost_) team_.end_turn();
    }
    Turn(const Turn&) = delete;

   private:
    Team& team_;
    const bool outermost_;
    const StandardFloats floats_;  // for what the caller computes between jobs
  };

  // Calls task(index, thread) for each index below `count`. Tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    if (count == 1 || size_ == 1) {
      const StandardFloats floats;
      for (int index = 0; index < count; ++index) task(index, 0);
    } else if (count > 0) {
      share(count, &task, [](const void* erased, int index, int thread) {
        (*static_cast<const Task*>(erased))(index, thread);
      });
    }
  }

 private:
  void take_turn();
  void end_turn();
  void share(int count, const void* task, Pool::Call call);
  void give_way();

  Pool& pool_;
  const int size_;
  const bool yields_;
  bool has_turn_ = false;
  std::chrono::steady_clock::time_point turn_began_;
};

}  // namespace forerun
