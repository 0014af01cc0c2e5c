#include "dispatch.h"

#include <stdexcept>

#include "system.h"

namespace forerun {
namespace {

#if defined(__x86_64__)
// Not the compiler's built-ins, which need a runtime library that clang-cl does not link.
struct Cpuid {
  unsigned eax, ebx, ecx, edx;
  explicit Cpuid(unsigned leaf, unsigned subleaf = 0) {
    asm volatile("cpuid" : "=a"(eax), "=b"(ebx), "=c"(ecx), "=d"(edx) : "a"(leaf), "c"(subleaf));
  }
};

template <int... kBits>
bool has_bits(unsigned word) {
  return ((word >> kBits & 1) && ...);
}

void add_x86_kernels(std::vector<const Kernels*>& found) {
  constexpr int kFma = 12, kXgetbv = 27, kAvx = 28, kF16c = 29;
  constexpr int kAvx2 = 5, kAvx512F = 16, kAvx512Bw = 30, kAvx512Vl = 31, kAvx512Vnni = 11;
  constexpr int kAvxVnni = 4;
  if (Cpuid(0).eax < 7 || !has_bits<kFma, kXgetbv, kAvx, kF16c>(Cpuid(1).ecx)) return;
  // The registers that the system saves: bits 1 and 2 for AVX, and 5 to 7 for AVX-512.
  unsigned saved, high;
  asm volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  const Cpuid extended(7);
  if (!has_bits<1, 2>(saved) || !has_bits<kAvx2>(extended.ebx)) return;
  if ((kSavesAvx512OnFirstUse || has_bits<5, 6, 7>(saved)) &&
      has_bits<kAvx512F, kAvx512Bw, kAvx512Vl>(extended.ebx) &&
      has_bits<kAvx512Vnni>(extended.ecx)) {
    found.push_back(&kAvx512Kernels);
  }
  if (extended.eax >= 1 && has_bits<kAvxVnni>(Cpuid(7, 1).eax)) found.push_back(&kAvxVnniKernels);
  found.push_back(&kAvx2Kernels);
}
#endif

}  // namespace

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  add_x86_kernels(found);
#elif defined(__aarch64__)
  if (has_arm_dot_product()) found.push_back(&kNeonKernels);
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
