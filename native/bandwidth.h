// How fast these threads can read memory: the ceiling for decoding.
#pragma once

#include <algorithm>
#include <chrono>

#include "kernels.h"
#include "pool.h"
#include "support.h"

namespace forerun {

// Bytes per second: the median of a few passes over a buffer, which should exceed the caches.
inline double read_bandwidth(const Kernels& kernels, Team& team, size_t bytes) {
  constexpr size_t kTaskFloats = 64 * 1024;
  const int tasks = int(std::max<size_t>(1, bytes / sizeof(float) / kTaskFloats));
  const Buffer<float> data(tasks * kTaskFloats, 1.0f);
  double seconds[7];
  for (double& taken : seconds) {
    const auto started = std::chrono::steady_clock::now();
    team.run(tasks,
             [&](int task, int) { kernels.read_all(&data[task * kTaskFloats], kTaskFloats); });
    taken = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  }
  std::ranges::sort(seconds);
  return double(data.size() * sizeof(float)) / seconds[3];
}

}  // namespace forerun
