#include "dispatch.h"

#include <stdexcept>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace forerun {

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#ifdef __x86_64__
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C)) {
    found.push_back(&kAvx2Kernels);
  }
#endif
  found.push_back(&kPortableKernels);
  return found;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run the instruction set " + name);
}

}  // namespace forerun
