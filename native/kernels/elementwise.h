// Kernels over one vector.

// Sixteen floats from x[at], with `filler` past `count`, so that a tail needs no scalar loop.
FORERUN_INLINE Vec load_within(const float* x, int at, int count, float filler) {
  if (at + kPanel <= count) return load(x + at);
  float lanes[kPanel];
  for (int i = 0; i < kPanel; ++i) lanes[i] = at + i < count ? x[at + i] : filler;
  return load(lanes);
}

FORERUN_INLINE void store_within(float* out, int at, int count, Vec value) {
  if (at + kPanel <= count) return store(out + at, value);
  float lanes[kPanel];
  store(lanes, value);
  for (int i = at; i < count; ++i) out[i] = lanes[i - at];
}

// Within 2e-7 of e^x. Exactly 1 at 0 and exactly 0 below -80, which masking relies on.
FORERUN_INLINE Vec exp(Vec x) {
  const Vec clamped = min(splat(88.0f), max(splat(-81.0f), x));
  const Vec n = nearest(clamped * splat(1.44269504f));
  // ln 2 in two parts; the first has few enough bits that n times it is exact.
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), clamped));
  Vec series = splat(1.0f / 5040);
  series = fma(series, r, splat(1.0f / 720));
  series = fma(series, r, splat(1.0f / 120));
  series = fma(series, r, splat(1.0f / 24));
  series = fma(series, r, splat(1.0f / 6));
  series = fma(series, r, splat(0.5f));
  series = fma(series, r, splat(1.0f));
  series = fma(series, r, splat(1.0f));
  return zero_where_less(series * power_of_two(n), x, splat(-80.0f));
}

// A block's steps form one long chain. Taking each step for several blocks lets them overlap.
void quantize(const float* x, int blocks, ActivationBlock* out) {
  constexpr int kTogether = 16;
  for (; blocks > 0; blocks -= kTogether, x += kTogether * kBlock, out += kTogether) {
    const int count = lesser(blocks, kTogether);
    float inverses[kTogether];
    for (int b = 0; b < count; ++b) {
      const float* block = x + b * kBlock;
      const float largest = max_lane(max(abs(load(block)), abs(load(block + kPanel))));
      inverses[b] = largest > 1e-30f ? 127.0f / largest : 0.0f;
      out[b].scale = largest / 127.0f;
    }
    for (int b = 0; b < count; ++b) {
      const Vec inverse = splat(inverses[b]);
      const Vec first = nearest(load(x + b * kBlock) * inverse);
      const Vec second = nearest(load(x + b * kBlock + kPanel) * inverse);
      store_bytes(out[b].values, first, second);
      out[b].total = out[b].scale * sum_lanes(first + second);
      set_offsets(out[b], first, second);
    }
  }
}

void normalize(const float* x, const NormView& norm, int count, float* out) {
  float mean = 0;
  if (norm.centred) {
    Vec sum = splat(0.0f);
    for (int i = 0; i < count; i += kPanel) sum = sum + load_within(x, i, count, 0);
    mean = sum_lanes(sum) / float(count);
  }
  const auto deviation = [&](int i) { return load_within(x, i, count, mean) - splat(mean); };
  Vec squares = splat(0.0f);
  for (int i = 0; i < count; i += kPanel) squares = fma(deviation(i), deviation(i), squares);
  const Vec scale = splat(1 / __builtin_sqrtf(sum_lanes(squares) / float(count) + norm.epsilon));
  for (int i = 0; i < count; i += kPanel) {
    Vec value = deviation(i) * scale * load_within(norm.weight, i, count, 0);
    if (norm.bias) value = value + load_within(norm.bias, i, count, 0);
    store_within(out, i, count, value);
  }
}

// max(x, 0) - |x| * Q(|x|), with the normal tail Q of Abramowitz and Stegun's 26.2.17. It is within
// 3e-7 of the exact GELU.
FORERUN_INLINE Vec gelu(Vec x) {
  const Vec size = abs(x), t = splat(1.0f) / fma(size, splat(0.2316419f), splat(1.0f));
  Vec series = splat(0.5307027145f);  // the coefficients, divided by sqrt(2 pi)
  series = fma(series, t, splat(-0.7265760135f));
  series = fma(series, t, splat(0.7107068705f));
  series = fma(series, t, splat(-0.142248368f));
  series = fma(series, t, splat(0.127414796f));
  return max(splat(0.0f), x) - size * t * series * exp(x * x * splat(-0.5f));
}

FORERUN_INLINE Vec tanh_of_half(Vec x) {
  const Vec grown = exp(x);
  return (grown - splat(1.0f)) / (grown + splat(1.0f));
}

void activate(Activation activation, float* x, const float* factor, int padded) {
  if (activation == Activation::gelu || activation == Activation::tanh) {
    for (int i = 0; i < padded; i += kPanel) {
      const Vec in = load(x + i);
      const Vec value = activation == Activation::gelu ? gelu(in) : tanh_of_half(in + in);
      store(x + i, factor ? value * load(factor + i) : value);
    }
    return;
  }
  for (int i = 0; i < padded; i += kPanel) {
    // GELU is x * sigmoid(something) too, since (1 + tanh(y)) / 2 = sigmoid(2 y).
    const Vec in = load(x + i);
    const Vec inner = activation == Activation::gelu_tanh
                          ? in * fma(in * in, splat(1.59576912f * 0.044715f), splat(1.59576912f))
                          : in;
    const Vec above = activation == Activation::sigmoid ? splat(1.0f) : in;
    const Vec value =
        activation == Activation::identity ? in : above / (splat(1.0f) + exp(splat(0.0f) - inner));
    store(x + i, factor ? value * load(factor + i) : value);
  }
}

void soft_cap(float* x, int padded, float cap) {
  for (int i = 0; i < padded; i += kPanel) {
    store(x + i, tanh_of_half(load(x + i) * splat(2 / cap)) * splat(cap));
  }
}

void to_half(const float* x, int padded, Half* out) {
  for (int i = 0; i < padded; i += kPanel) {
    store_half(out + i, min(splat(65504.0f), max(splat(-65504.0f), load(x + i))));
  }
}

float maximum(const float* x, int count) {
  Vec best = splat(-kInfinity);
  for (int i = 0; i < count; i += kPanel) best = max(best, load_within(x, i, count, -kInfinity));
  return max_lane(best);
}

double exp_sum(const float* x, int count, float shift, float scale, float floor) {
  double total = 0;
  // Short float sums, added up in double: a vocabulary is long enough to lose digits otherwise.
  for (int start = 0; start < count; start += 512) {
    Vec sum = splat(0.0f);
    for (int i = start; i < lesser(count, start + 512); i += kPanel) {
      const Vec lanes = load_within(x, i, count, -kInfinity);
      if (!lanes_at_least(lanes, splat(floor))) continue;
      sum = sum + zero_where_less(exp((lanes - splat(shift)) * splat(scale)), lanes, splat(floor));
    }
    total += sum_lanes(sum);
  }
  return total;
}

void add_noise_bound(const float* x, int count, float shift, float scale, uint64_t key,
                     float* __restrict out) {
  for (int i = 0; i < count; ++i)
    out[i] = (x[i] - shift) * scale + gumbel_bound(noise_hash(key, i));
}

int select(const float* x, int count, float floor, int* indexes) {
  int found = 0, i = 0;
  for (; i + kPanel <= count; i += kPanel) {
    for (uint32_t hits = lanes_at_least(load(x + i), splat(floor)); hits; hits &= hits - 1) {
      indexes[found++] = i + __builtin_ctz(hits);
    }
  }
  for (; i < count; ++i) {
    if (x[i] >= floor) indexes[found++] = i;
  }
  return found;
}

void round_block(const RoundingBlock& block, const float* scales, float (*integers)[kPanel],
                 float* costs) {
  const Vec scale = load(scales);
  const Vec inverse = zero_where_less(splat(1.0f) / scale, abs(scale), splat(1e-30f));
  Vec targets[kBlock], cost = splat(0.0f);
  for (int i = 0; i < kBlock; ++i) targets[i] = load(block.targets[i]);
  for (int i = kBlock - 1; i >= 0; --i) {
    const Vec integer = min(max(nearest(targets[i] * inverse), splat(-8.0f)), splat(7.0f));
    const Vec miss = targets[i] - integer * scale, error = load(block.weights[i]) - integer * scale;
    store(integers[i], integer);
    cost = fma(miss * miss, splat(block.importance[i]), cost);
    for (int j = i - 1; j >= 0; --j)
      targets[j] = fma(error, splat(block.feedback[i][j]), targets[j]);
  }
  store(costs, cost);
}

float read_all(const float* x, size_t padded) {
  Vec best = splat(0.0f);
  for (size_t i = 0; i < padded; i += kPanel) {
    prefetch(x + i, kPrefetchBytes, sizeof(float) * kPanel);
    best = max(best, load(x + i));
  }
  return max_lane(best);
}
