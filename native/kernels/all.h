// Every kernel, written once against what an instruction set's file defines, by itself or through
// the files in simd/:
//   Vec                                   sixteen float lanes and their operations
//   block_dots, unpack, set_offsets       exact integer dots of a quantised block
//   group_sums, load_shifted              for the floors and the 8-bit scales of some blocks
//   key_dots, value_dots, key_offset      exact integer dots of the 8-bit cache
//   kFloatTile, kBlockTile, kUnpackFrom   tile sizes that suit its registers
// That file includes this one inside an unnamed namespace. The kernels use nothing from the
// standard library, whose inline functions the linker would share between instruction sets.

// clang-format off
#include "kernels/tiling.h"
#include "kernels/elementwise.h"
#include "kernels/multiply.h"
#include "kernels/segment.h"
#include "kernels/attend.h"
#include "kernels/round_q8.h"
#include "kernels/attend_q8.h"
#include "kernels/recur.h"
// clang-format on

constexpr Kernels kernel_table(const char* name) {
  return {name,
          multiply,
          multiply_in_turn,
          quantize,
          normalize,
          activate,
          soft_cap,
          to_half,
          {attend, merge, score},
          {attend_q8, merge_q8, score_q8},
          round_query,
          write_q8,
          multiply_add,
          delta_rule,
          maximum,
          exp_sum,
          add_noise_bound,
          select,
          round_block,
          read_all};
}
