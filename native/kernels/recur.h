// Kernels of the recurrent blocks.

void multiply_add(const float* x, const float* weights, int count, float* sums) {
  for (int i = 0; i < count; i += kPanel) {
    store(sums + i,
          fma(load_within(x, i, count, 0), load_within(weights, i, count, 0), load(sums + i)));
  }
}

// The sum of term(k, sum) over the keys. It is split in four by k % 4 on every instruction set,
// since one chain of multiply-adds would wait for itself.
template <class Term>
FORERUN_INLINE Vec sum_over_keys(int key_dim, Term term) {
  Vec sums[4] = {splat(0.0f), splat(0.0f), splat(0.0f), splat(0.0f)};
  int k = 0;
  for (; k + 4 <= key_dim; k += 4) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) sums[i] = term(k + i, sums[i]);
  }
  for (; k < key_dim; ++k) sums[0] = term(k, sums[0]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// The state's columns never meet, so each strip of 16 goes through all the rows before the next.
void delta_rule(float* state, int key_dim, int value_dim, const DeltaRow* rows, int count) {
  for (int column = 0; column < value_dim; column += kPanel, state += key_dim * kPanel) {
    for (const DeltaRow* row = rows; row < rows + count; ++row) {
      const float *key = row->key, *query = row->query;
      const Vec decay = splat(row->decay);
      const Vec known = sum_over_keys(key_dim, [&](int k, Vec sum) FORERUN_INLINE_LAMBDA {
        prefetch(state + k * kPanel, kPrefetchBytes, 1);
        return fma(load(state + k * kPanel), splat(key[k]), sum);
      });
      const Vec value = load_within(row->value, column, value_dim, 0);
      const Vec delta = (value - known * decay) * splat(row->beta);
      const Vec out = sum_over_keys(key_dim, [&](int k, Vec sum) FORERUN_INLINE_LAMBDA {
        const Vec updated = fma(delta, splat(key[k]), load(state + k * kPanel) * decay);
        store(state + k * kPanel, updated);
        return fma(updated, splat(query[k]), sum);
      });
      if (row->out) store_within(row->out, column, value_dim, out);
    }
  }
}
