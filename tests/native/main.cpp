#include "check.h"
#include "dispatch.h"

namespace forerun {
extern const Kernels kEmulatedAvx512, kEmulatedAvxVnni;
}

int main() {
  using namespace forerun;
  std::vector<const Kernels*> tables = supported_kernels();
#ifdef FORERUN_SIMDE
  tables = {&kEmulatedAvx512, &kEmulatedAvxVnni, &kAvx2Kernels};
#endif
  test_arithmetic();
  uint64_t first = 0;
  for (const Kernels* kernels : tables) {
    random_bits.seed(7);
    fingerprint = 0;
    test_kernels(*kernels);
    test_q8_cache(*kernels);
    test_blocks(*kernels);
    test_lora(*kernels);
    test_encoder(*kernels);
    test_threads(*kernels);
    if (kernels == tables[0]) first = fingerprint;
    if (kernels != &kPortableKernels || kPortableFuses) CHECK(fingerprint == first);
    std::printf("tested %s\n", kernels->name);
  }
  std::printf("%d checks, %d failures\n", checks.load(), failures.load());
  return failures != 0;
}
