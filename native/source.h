// The row-major element types that files hold.
#pragma once

#include "layout.h"

namespace forerun {

// All but the last are GGUF's. A block of nvfp4_scaled is a float factor and then one of nvfp4.
// clang-format off
enum class Source {
  f32, f16, bf16, q1_0, q2_0, q4_0, q4_1, q5_0, q5_1, q8_0, q2_k, q3_k, q4_k, q5_k, q6_k,
  iq1_s, iq1_m, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s, iq4_nl, iq4_xs, tq1_0, tq2_0,
  mxfp4, nvfp4, nvfp4_scaled
};
// clang-format on

struct SourceShape {
  const char* name;
  int elements, bytes;  // of a block
  Format exact;         // the format that holds it without loss
};

// In the order of Source.
inline constexpr SourceShape kSourceShapes[] = {
    {"F32", 1, 4, Format::f32},
    {"F16", 1, 2, Format::f16},
    {"BF16", 1, 2, Format::bf16},
    {"Q1_0", 128, 18, Format::q2},
    {"Q2_0", 64, 18, Format::q2},
    {"Q4_0", 32, 18, Format::q4},
    {"Q4_1", 32, 20, Format::q4_1},
    {"Q5_0", 32, 22, Format::q5},
    {"Q5_1", 32, 24, Format::q5_1},
    {"Q8_0", 32, 34, Format::q8},
    {"Q2_K", 256, 84, Format::q2k},
    {"Q3_K", 256, 110, Format::q3k},
    {"Q4_K", 256, 144, Format::q4k},
    {"Q5_K", 256, 176, Format::q5k},
    {"Q6_K", 256, 210, Format::q6k},
    {"IQ1_S", 256, 50, Format::iq1_s},
    {"IQ1_M", 256, 56, Format::iq1_m},
    {"IQ2_XXS", 256, 66, Format::iq2_xxs},
    {"IQ2_XS", 256, 74, Format::iq2},
    {"IQ2_S", 256, 82, Format::iq2},
    {"IQ3_XXS", 256, 98, Format::iq3_xxs},
    {"IQ3_S", 256, 110, Format::iq3_s},
    {"IQ4_NL", 32, 18, Format::iq4_nl},
    {"IQ4_XS", 256, 136, Format::iq4_xs},
    {"TQ1_0", 256, 54, Format::q2},
    {"TQ2_0", 256, 66, Format::q2},
    {"MXFP4", 32, 17, Format::mxfp4},
    {"NVFP4", 64, 36, Format::nvfp4},
    {"NVFP4_SCALED", 64, 40, Format::nvfp4},
};
constexpr int kSources = sizeof kSourceShapes / sizeof(SourceShape);
static_assert(kSources == int(Source::nvfp4_scaled) + 1);

constexpr SourceShape shape_of(Source source) { return kSourceShapes[int(source)]; }

}  // namespace forerun
