#include "system.h"

#include <new>
#include <thread>
#include <utility>

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace forerun {
namespace {

// Only whole pages of the system's can be released: those at the ends may hold a neighbour's bytes.
std::pair<void*, size_t> whole_pages(const uint8_t* start, size_t bytes, uintptr_t page) {
  const uintptr_t from = (uintptr_t(start) + page - 1) / page * page;
  const uintptr_t to = (uintptr_t(start) + bytes) / page * page;
  return {reinterpret_cast<void*>(from), from < to ? to - from : 0};
}

#if defined(__x86_64__)
constexpr uint32_t kStandardMode = 0x1f80;

uint32_t float_mode() {
  uint32_t mode;
  asm volatile("stmxcsr %0" : "=m"(mode));
  return mode & ~0x3f;  // those bits only record exceptions
}

void set_float_mode(uint32_t mode) { asm volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
#elif defined(__aarch64__)
constexpr uint32_t kStandardMode = 0;

uint32_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return uint32_t(mode);
}

void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
constexpr uint32_t kStandardMode = 0;
uint32_t float_mode() { return kStandardMode; }
void set_float_mode(uint32_t) {}
#endif

}  // namespace

StandardFloats::StandardFloats() : mode_(float_mode()) {
  if (mode_ != kStandardMode) set_float_mode(kStandardMode);
}

StandardFloats::~StandardFloats() {
  if (mode_ != kStandardMode) set_float_mode(mode_);
}

#ifdef _WIN32

namespace {

struct CommitRefused : std::bad_alloc {
  const char* what() const noexcept override {
    return "Windows has no more memory for the KV cache: close other programs, enlarge the paging "
           "file, or choose a smaller cache";
  }
};

}  // namespace

Reservation::Reservation(int slots, size_t slot_bytes)
    : slot_bytes_(slot_bytes), bytes_(slots * slot_bytes), committed_(slots) {
  start_ = static_cast<uint8_t*>(VirtualAlloc(nullptr, bytes_, MEM_RESERVE, PAGE_NOACCESS));
  if (!start_) throw std::bad_alloc();
}

Reservation::~Reservation() { VirtualFree(start_, 0, MEM_RELEASE); }

// A page that a neighbour has already committed keeps its bytes.
void Reservation::charge(int index) {
  if (!VirtualAlloc(slot(index), slot_bytes_, MEM_COMMIT, PAGE_READWRITE)) throw CommitRefused();
  committed_[index].store(true, std::memory_order_release);
}

void Reservation::release(int index) {
  SYSTEM_INFO system;
  GetSystemInfo(&system);
  committed_[index] = false;
  const auto [from, bytes] = whole_pages(slot(index), slot_bytes_, system.dwPageSize);
  if (bytes) VirtualFree(from, bytes, MEM_DECOMMIT);
}

int64_t process_id() { return GetCurrentProcessId(); }

// MinGW's std::atomic::wait takes a mutex and a condition variable; these are Windows' futex.
void sleep_while(const std::atomic<int>& value, int seen) {
  WaitOnAddress(const_cast<std::atomic<int>*>(&value), &seen, sizeof seen, INFINITE);
}

void wake_all(std::atomic<int>& value) { WakeByAddressAll(&value); }

void yield_core() { SwitchToThread(); }

// Processors come in groups of up to 64, and Windows 10 keeps a process's threads in one of them.
void spread_thread(int thread, int threads) {
  const WORD groups = GetActiveProcessorGroupCount();
  DWORD_PTR allowed = 0, all = 0;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
  if (groups < 2 || allowed != all) return;  // the user's own choice of cores stands
  PROCESSOR_NUMBER here;
  GetCurrentProcessorNumberEx(&here);
  // Each group gets threads in proportion to its size, starting with that of thread 0.
  DWORD place = thread * GetActiveProcessorCount(ALL_PROCESSOR_GROUPS) / threads;
  for (WORD step = 0; step < groups; ++step) {
    GROUP_AFFINITY affinity{};
    affinity.Group = (here.Group + step) % groups;
    const DWORD size = GetActiveProcessorCount(affinity.Group);
    if (place < size) {
      affinity.Mask = ~KAFFINITY(0) >> (64 - size);
      SetThreadGroupAffinity(GetCurrentThread(), &affinity, nullptr);
      return;
    }
    place -= size;
  }
}

#else

Reservation::Reservation(int slots, size_t slot_bytes)
    : slot_bytes_(slot_bytes), bytes_(slots * slot_bytes) {
  void* memory =
      mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes_, MADV_HUGEPAGE);
#endif
  start_ = static_cast<uint8_t*>(memory);
}

Reservation::~Reservation() { munmap(start_, bytes_); }

void Reservation::charge(int) {}

void Reservation::release(int index) {
#ifdef MADV_NOHUGEPAGE
  // Linux would otherwise fill the holes again, as it gathers pages into huge ones.
  if (!std::exchange(has_holes_, true)) madvise(start_, bytes_, MADV_NOHUGEPAGE);
#endif
  const auto [from, bytes] = whole_pages(slot(index), slot_bytes_, sysconf(_SC_PAGESIZE));
#ifdef __APPLE__
  if (bytes) madvise(from, bytes, MADV_FREE);
#else
  if (bytes) madvise(from, bytes, MADV_DONTNEED);
#endif
}

int64_t process_id() { return getpid(); }

void sleep_while(const std::atomic<int>& value, int seen) { value.wait(seen); }

void wake_all(std::atomic<int>& value) { value.notify_all(); }

void yield_core() { std::this_thread::yield(); }

void spread_thread(int, int) {}

#endif

bool has_arm_dot_product() {
#if defined(__aarch64__) && defined(__APPLE__)
  return true;
#elif defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}

}  // namespace forerun
