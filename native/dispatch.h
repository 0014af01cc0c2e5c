// The one place where an instruction set is chosen.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace forerun {

// The kernels that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

const Kernels& kernels_named(const std::string& name);

}  // namespace forerun
