#include "check.h"
#include "dispatch.h"

namespace forerun {
extern const Kernels kEmulatedAvx512, kEmulatedAvxVnni;
}

int main() {
  using namespace forerun;
  std::vector<const Kernels*> tables = supported_kernels();
#ifdef FORERUN_SIMDE
  tables = {&kEmulatedAvx512, &kEmulatedAvxVnni};
#endif
  for (const Kernels* kernels : tables) {
    test_kernels(*kernels);
    test_q8_cache(*kernels);
    test_blocks(*kernels);
    test_lora(*kernels);
    test_encoder(*kernels);
    test_threads(*kernels);
    std::printf("tested %s\n", kernels->name);
  }
  std::printf("%d checks, %d failures\n", checks.load(), failures.load());
  return failures != 0;
}
