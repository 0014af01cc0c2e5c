// Each kernel against plain double arithmetic, at sizes that fit no tile.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "check.h"
#include "kv_cache.h"
#include "pack.h"
#include "unit_row.h"

namespace forerun {
namespace {

constexpr double kEpsilon = 0x1p-24;

double half_value(Half bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double size =
      exponent ? std::ldexp(1024 + fraction, exponent - 25) : std::ldexp(fraction, -24);
  return bits >> 15 ? -size : size;
}

// Random rows of a source type. `extreme` fills the integers with their lowest or highest value.
std::vector<uint8_t> random_rows(Source source, int rows, int columns, int extreme) {
  const SourceShape shape = shape_of(source);
  std::vector<uint8_t> bytes(size_t(rows) * (columns / shape.elements) * shape.bytes);
  const uint8_t fills[] = {0, 0x00, 0xff, 0x80, 0x7f, 0x77};
  for (uint8_t& byte : bytes) byte = extreme ? fills[extreme] : uint8_t(random_bits());
  // Keeps every float and scale of a moderate size, by setting the top bits of its exponent.
  for (size_t at = 0; at < bytes.size(); at += shape.bytes) {
    const auto tame = [&](int top_byte) {
      bytes[at + top_byte] = (bytes[at + top_byte] & 0x83) | 0x3c;
    };
    switch (source) {
      case Source::f32:
      case Source::nvfp4_scaled:
        tame(3);
        break;
      case Source::q2_k:
        tame(shape.bytes - 3);
        [[fallthrough]];
      case Source::q3_k:
      case Source::q6_k:
      case Source::iq1_m:
      case Source::tq1_0:
      case Source::tq2_0:
        tame(shape.bytes - 1);
        break;
      case Source::mxfp4:
        bytes[at] = uint8_t(90 + bytes[at] % 64);  // well beyond a half's range
        break;
      case Source::nvfp4:
        break;
      case Source::q4_1:
      case Source::q5_1:
      case Source::q4_k:
      case Source::q5_k:
        tame(3);
        [[fallthrough]];
      default:
        tame(1);
    }
  }
  return bytes;
}

// The weights come from unpack_row, which the Python tests hold to the gguf library's values.
void test_multiply(const Kernels& kernels, Source source, int columns, int extreme) {
  const int rows = 19, blocks = ceil_div(columns, kBlock), stride = blocks * kBlock;
  const Format format = shape_of(source).exact;
  Pool pool;
  Team team(pool, 1);
  Buffer<uint8_t> packed(packed_bytes(format, rows, columns));
  const std::vector<uint8_t> stored = random_rows(source, rows, columns, extreme);
  CHECK(pack(team, stored, source, rows, columns, format, packed));
  const Matrix matrix{packed.data(), format, rows, columns};

  std::vector<float> x = random_floats(kMaxTokens * stride), weights(columns), decoded(columns);
  for (int i = 0; extreme && i < 2 * stride; ++i) x[i] = i < stride ? 1 : -1;
  std::vector<ActivationBlock> quantized(kMaxTokens * blocks);
  kernels.quantize(x.data(), kMaxTokens * blocks, quantized.data());

  for (int panel = 0; panel < 2; ++panel) {
    float alone[kMaxTokens][kPanel], together[kMaxTokens][kPanel];
    for (int t = 0; t < kMaxTokens; ++t) {
      kernels.multiply(matrix, panel, {&x[t * stride], size_t(stride), &quantized[t * blocks]}, 1,
                       alone[t]);
    }
    for (int tokens : {2, 3, 4, 5, 7, 8, 9, 13, 23, 33, 64}) {
      kernels.multiply(matrix, panel, {x.data(), size_t(stride), quantized.data()}, tokens,
                       together[0]);
      CHECK(std::memcmp(alone, together, tokens * sizeof alone[0]) == 0);
    }
    for (int tokens : {1, 26, kMaxTokens}) {
      float pair[2 * kMaxTokens][kPanel];
      kernels.multiply_pair(matrix, 0, {x.data(), size_t(stride), quantized.data()}, tokens,
                            pair[0]);
      CHECK(std::memcmp(alone, pair[panel * tokens], tokens * sizeof alone[0]) == 0);
    }
    for (int row = panel * kPanel; row < lesser(rows, (panel + 1) * kPanel); ++row) {
      unpack_row(matrix, row, weights.data());
      decode_row(&stored[stored.size() / rows * row], source, columns, decoded.data());
      CHECK(decoded == weights);
      double largest = 0;
      for (float weight : weights) largest = std::max<double>(largest, std::abs(weight));
      for (int t = 0; t < 5; ++t) {
        double sum = 0, size = 0;
        for (int i = 0; i < columns; ++i) {
          const ActivationBlock& block = quantized[t * blocks + i / kBlock];
          const double input = is_quantized(format) ? double(block.scale) * block.values[i % kBlock]
                                                    : x[t * stride + i];
          sum += input * weights[i];
          size += std::abs(input) * largest;
        }
        CHECK_NEAR(alone[t][row % kPanel], sum, 32 * kEpsilon * size);
      }
    }
  }
}

// Random bytes never give a grid's largest value in every column, so this fills the codes directly.
void test_largest_dots(const Kernels& kernels, Format format) {
  with_unit(format, [&]<class Unit>(Unit*) {
    if constexpr (requires(Unit unit) { unit.blocks[0].codes.planes, Unit::kDivisor; }) {
      constexpr int kColumns = Unit::kBlocks * kBlock, kTokens = 33;
      const std::vector<float> x(kTokens * kColumns, 127.0f);
      std::vector<ActivationBlock> quantized(kTokens * Unit::kBlocks);
      kernels.quantize(x.data(), int(quantized.size()), quantized.data());
      for (int first = 0; first < 16; ++first) {
        Unit unit;
        UnitRow row{};
        row.scale = 0x3c00;
        std::ranges::fill(row.steps, Unit::kDivisor);
        const int index = first % (1 << CodesOf<Unit>::kBits);
        std::ranges::fill(row.integers, index);
        for (int lane = 0; lane < kPanel; ++lane) place(row, lane, unit);
        const Matrix matrix{reinterpret_cast<const uint8_t*>(&unit), format, kPanel, kColumns};
        for (int tokens : {1, kTokens}) {
          float out[kTokens * kPanel];
          kernels.multiply(matrix, 0, {x.data(), kColumns, quantized.data()}, tokens, out);
          CHECK(out[tokens * kPanel - 1] == 127.0f * kColumns * CodesOf<Unit>::kTable[index]);
        }
      }
    }
  });
}

void test_quantize(const Kernels& kernels) {
  std::vector<float> x = random_floats(5 * kBlock, 30);
  std::fill_n(x.begin(), kBlock, 0.0f);
  ActivationBlock blocks[5];
  kernels.quantize(x.data(), 5, blocks);
  for (int b = 0; b < 5; ++b) {
    double largest = 0, total = 0;
    for (int i = 0; i < kBlock; ++i)
      largest = std::max<double>(largest, std::abs(x[b * kBlock + i]));
    CHECK_NEAR(blocks[b].scale, largest / 127, kEpsilon * largest);
    for (int i = 0; i < kBlock; ++i) {
      const double value = double(blocks[b].scale) * blocks[b].values[i];
      CHECK_NEAR(value, x[b * kBlock + i], 0.5001 * blocks[b].scale);
      total += value;
    }
    CHECK_NEAR(blocks[b].total, total, 2 * kEpsilon * std::abs(total));
  }
}

void test_normalize(const Kernels& kernels, int count, bool centred) {
  std::vector<float> x = random_floats(count, 3), out(count);
  const std::vector<float> weight = random_floats(count), bias = random_floats(count);
  for (float& value : x) value += 2;
  kernels.normalize(x.data(), {weight.data(), centred ? bias.data() : nullptr, 0.01f, centred},
                    count, out.data());
  const double mean = centred ? std::accumulate(x.begin(), x.end(), 0.0) / count : 0;
  double squares = 0;
  for (float value : x) squares += (value - mean) * (value - mean);
  for (int i = 0; i < count; ++i) {
    const double scaled = (x[i] - mean) / std::sqrt(squares / count + 0.01) * weight[i];
    CHECK_NEAR(out[i], scaled + (centred ? bias[i] : 0), 1e-5);
  }
}

void test_curves(const Kernels& kernels) {
  std::vector<float> x = random_floats(160, 6);
  const std::vector<float> factor = random_floats(160);
  x[0] = 0, x[1] = 500, x[2] = -500, x[3] = 1e6, x[4] = -1e6, x[5] = 1e-7f;
  std::vector<float> silu = x, gelu = x, capped = x;
  std::vector<Half> halves(160);
  kernels.activate(Activation::silu, silu.data(), factor.data(), 160);
  kernels.activate(Activation::gelu_tanh, gelu.data(), nullptr, 160);
  kernels.soft_cap(capped.data(), 160, 5);
  kernels.to_half(x.data(), 160, halves.data());
  for (int i = 0; i < 160; ++i) {
    const double in = x[i], slack = 1e-6 * (1 + std::abs(in));
    CHECK_NEAR(silu[i], in / (1 + std::exp(-in)) * factor[i], 4 * slack);
    CHECK_NEAR(gelu[i],
               in / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (in + 0.044715 * in * in * in))),
               slack);
    CHECK_NEAR(capped[i], 5 * std::tanh(in / 5), 2e-6);
    CHECK_NEAR(half_value(halves[i]), std::clamp(in, -65504.0, 65504.0),
               0x1p-11 * std::abs(in) + 0x1p-25);
    CHECK((halves[i] & 0x7c00) != 0x7c00);
  }
}

void test_reductions(const Kernels& kernels, int count) {
  std::vector<float> x = random_floats(count, 4);
  for (float& value : x) value -= 50;  // so that a tail filled with zeros would show
  if (count > 2) x[1] = -INFINITY;
  const float largest = *std::ranges::max_element(x);
  CHECK(kernels.maximum(x.data(), count) == largest);
  std::vector<float> bounds(count);
  kernels.add_noise_bound(x.data(), count, largest, 0.75f, 99, bounds.data());
  double total = 0;
  std::vector<int> expected, found(count);
  for (int i = 0; i < count; ++i) {
    const double scaled = (double(x[i]) - largest) * 0.75;
    const double noise = -std::log(-std::log(((noise_hash(99, i) >> 9) + 0.5) * 0x1p-23));
    CHECK(bounds[i] >= scaled + noise);
    if (noise > 2 && std::isfinite(scaled)) CHECK_NEAR(bounds[i], scaled + noise, 0.15);
    if (x[i] < x.back()) continue;
    total += std::exp(scaled);
    expected.push_back(i);
  }
  CHECK_NEAR(kernels.exp_sum(x.data(), count, largest, 0.75f, x.back()), total, 1e-6 * total);
  found.resize(kernels.select(x.data(), count, x.back(), found.data()));
  CHECK(found == expected);
}

void test_round_block(const Kernels& kernels) {
  RoundingBlock block;
  const std::vector<float> noise = random_floats(sizeof block / sizeof(float));
  std::memcpy(&block, noise.data(), sizeof block);
  for (auto& row : block.feedback) {
    for (float& share : row) share /= 8;
  }
  std::vector<float> scales = random_floats(kPanel, 0.3f);
  scales[0] = 0;
  float integers[kBlock][kPanel], costs[kPanel];
  kernels.round_block(block, scales.data(), integers, costs);
  for (int l = 0; l < kPanel; ++l) {
    double cost = 0;
    for (int j = 0; j < kBlock; ++j) {
      double target = block.targets[j][l];
      for (int i = j + 1; i < kBlock; ++i) {
        target += (block.weights[i][l] - double(integers[i][l]) * scales[l]) * block.feedback[i][j];
      }
      CHECK_NEAR(integers[j][l], l ? std::clamp(target / scales[l], -8.0, 7.0) : 0, 0.501);
      CHECK(integers[j][l] == std::round(integers[j][l]));
      cost += std::pow(target - double(integers[j][l]) * scales[l], 2) * block.importance[j];
    }
    CHECK_NEAR(costs[l], cost, 1e-4);
  }
}

// Queries at the last positions of a text, seen once in pages and once with a path in scratch
// slots.
void test_attend(const Kernels& kernels, int head_dim, int length, int window, float cap) {
  const int count = lesser(length, 19), padded = round_up(head_dim, kPanel);
  const int pages = ceil_div(length, kPage), known = length - count + 1;
  KvCache cache(1, 1, head_dim, 0, pages, KvCache::least_page_bytes(1, 1, head_dim));
  cache.reserve_scratch(3 * count);
  std::vector<int> table(pages), path;
  std::iota(table.rbegin(), table.rend(), 0);
  for (int page : table) cache.commit_page(page);
  const std::vector<float> given = random_floats(2 * length * padded);
  std::vector<Half> keys(length * padded), values(length * padded);
  kernels.to_half(given.data(), int(keys.size()), keys.data());
  kernels.to_half(&given[keys.size()], int(keys.size()), values.data());
  std::vector<float> room(cache.room_floats());
  const auto write = [&](KvCache::Cell cell, int at) {
    const float* key = &given[at * padded];
    cache.write(kernels, cell, 0, 0, key, key + keys.size(), room.data());
  };
  for (int at = 0; at < length; ++at) {
    write(cache.paged(table.data(), at), at);
    if (at < known) continue;
    path.push_back(3 * (length - at) - 1);
    write(cache.scratch(path.back()), at);
  }

  const std::vector<float> vectors = random_floats(count * head_dim, 0.5f);
  std::vector<Query> paged, drafted;
  for (int q = 0; q < count; ++q) {
    const int first = window ? greater(0, known + q - window) : 0;
    paged.push_back({&vectors[q * head_dim], first, known + q, nullptr, 0});
    drafted.push_back({&vectors[q * head_dim], first, known, path.data(), q});
  }
  const size_t stride = partial_floats(head_dim);
  const auto run = [&](const Query* queries, int n) {
    std::vector<float> running(n * stride), next(n * stride), out;
    for (int segment = 0; segment * kSegment < length; ++segment) {
      kernels.f16.attend(cache.head(0, 0, table.data()), queries, n, segment, cap,
                         segment ? next.data() : running.data());
      for (int q = 0; segment && q < n; ++q)
        kernels.f16.merge(&running[q * stride], &next[q * stride], head_dim);
    }
    for (int i = 0; i < n * head_dim; ++i) {
      const float* partial = &running[i / head_dim * stride];
      out.push_back(partial[kPartialHeader + i % head_dim] / partial[1]);
    }
    return out;
  };
  const std::vector<float> got = run(paged.data(), count);
  CHECK(got == run(drafted.data(), count));

  for (int q = 0; q < count; ++q) {
    CHECK(std::ranges::equal(run(&drafted[q], 1), std::span(&got[q * head_dim], head_dim)));
    std::vector<double> sums(head_dim);
    double total = 0;
    for (int at = paged[q].first; at < known + q; ++at) {
      double score = 0;
      for (int d = 0; d < head_dim; ++d)
        score += vectors[q * head_dim + d] * half_value(keys[at * padded + d]);
      const double weight = std::exp(cap ? cap * std::tanh(score / cap) : score);
      total += weight;
      for (int d = 0; d < head_dim; ++d) sums[d] += weight * half_value(values[at * padded + d]);
    }
    for (int d = 0; d < head_dim; ++d) CHECK_NEAR(got[q * head_dim + d], sums[d] / total, 2e-5);
  }
}

}  // namespace

void test_kernels(const Kernels& kernels) {
  for (Source source : {Source::f32, Source::f16, Source::bf16}) {
    for (int columns : {1, 37, 131}) test_multiply(kernels, source, columns, 0);
  }
  for (int i = 0; i < kSources; ++i) {
    const Source source = Source(i);
    const int unit = shape_of(source).elements;
    if (unit == 1) continue;
    test_multiply(kernels, source, round_up(19 * kBlock, unit), 0);
    for (int extreme = 0; extreme <= 5; ++extreme) test_multiply(kernels, source, unit, extreme);
  }
  for (Format format : {Format::iq2_xxs, Format::iq3_xxs, Format::iq3_s, Format::iq4_xs}) {
    test_largest_dots(kernels, format);
  }
  test_quantize(kernels);
  test_curves(kernels);
  test_round_block(kernels);
  for (int count : {1, 15, 16, 17, 100, 1031}) {
    test_normalize(kernels, count, false);
    test_normalize(kernels, count, true);
    test_reductions(kernels, count);
  }
  for (int length : {1, 17, 33, 256, 263, 530}) {
    test_attend(kernels, 6, length, 0, 0);
    test_attend(kernels, 40, length, 0, 0);
    test_attend(kernels, 16, length, 5, 2);
    test_attend(kernels, 16, length, 270, 0);
  }
  CHECK(kernels.read_all(std::vector<float>(64, 3.0f).data(), 64) == 3);
}

}  // namespace forerun
