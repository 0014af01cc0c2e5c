// The bindings with which Python records a plan.
#include "bindings/bindings.h"
#include "plan.h"

namespace forerun {

namespace {

using Vector = std::optional<Floats>;

void bind_rowwise(nb::class_<Plan>& plan) {
  plan.def(
      "activate",
      [](Plan& self, Tensor& input, Activation activation, Tensor* factor, Tensor& output) {
        self.add(activate_op(input, activation, factor, output));
      },
      "input"_a, "activation"_a, "factor"_a.none(), "output"_a);
  plan.def("scale",
           [](Plan& self, Tensor& tensor, float factor) { self.add(scale_op(tensor, factor)); });
  plan.def("clamp", [](Plan& self, Tensor& tensor, float low, float high) {
    self.add(clamp_op(tensor, low, high));
  });
  plan.def("supply", [](Plan& self, int start, Tensor& tensor, bool add) {
    self.add(supply_op(start, tensor, add));
  });
  plan.def("columns", [](Plan& self, Tensor& input, int start, Tensor& output) {
    self.add(columns_op(input, start, output));
  });
  plan.def("join", [](Plan& self, std::vector<Tensor*> parts, Tensor& output) {
    self.add(join_op(std::move(parts), output));
  });
  plan.def(
      "spread",
      [](Plan& self, Tensor& input, Tensor* weights, float scale, Tensor& output, bool add) {
        self.add(spread_op(input, weights, scale, output, add));
      },
      "input"_a, "weights"_a.none(), "scale"_a, "output"_a, "add"_a);
  plan.def("mean_of_streams", [](Plan& self, Tensor& input, Tensor& output) {
    self.add(mean_of_streams_op(input, output));
  });
  plan.def("match_streams", [](Plan& self, Tensor& keys, Tensor& queries, Tensor& output) {
    self.add(match_streams_op(keys, queries, output));
  });
}

void bind_tables(nb::module_& m, nb::class_<Plan>& plan) {
  nb::class_<Table>(m, "Table")
      .def(nb::init<const Matrix&>(), nb::keep_alive<1, 2>())
      .def(
          "__init__",
          [](Table* self, const nb::tuple& views, Source source, int columns) {
            std::vector<std::span<const uint8_t>> pieces;
            for (nb::handle view : views) {
              const auto bytes = nb::cast<Bytes>(view, false);
              pieces.emplace_back(bytes.data(), bytes.size());
            }
            new (self) Table(std::move(pieces), source, columns);
          },
          nb::keep_alive<1, 2>());
  plan.def(
      "look_up",
      [](Plan& self, const Table& table, float scale, Tensor& output) {
        self.add(look_up_op(table, scale, output));
      },
      nb::keep_alive<1, 2>());
  using Numbers = std::vector<uint64_t>;
  plan.def(
      "look_up_ngrams",
      [](Plan& self, const Table& table, size_t state, Numbers multipliers, Numbers sizes,
         Numbers offsets, int boundary, Tensor& output) {
        self.add(look_up_ngrams_op(self.context(), table,
                                   {state, multipliers, sizes, offsets, boundary}, output));
      },
      nb::keep_alive<1, 2>());
}

void bind_experts(nb::module_& m, nb::class_<Plan>& plan) {
  nb::class_<Routing>(m, "Routing")
      .def(
          "__init__",
          [](Routing* self, int used, bool sigmoid, bool normalized, float scale,
             const Vector& choice_bias, const Vector& expert_scales) {
            new (self) Routing{
                used, sigmoid, normalized, scale, to_vector(choice_bias), to_vector(expert_scales)};
          },
          "used"_a, "sigmoid"_a, "normalized"_a, "scale"_a, "choice_bias"_a.none(),
          "expert_scales"_a.none());
  plan.def(
      "experts",
      [](Plan& self, Tensor& input, std::optional<Norm> norm, Tensor& scores, const Linear& gate,
         const Linear& up, const Linear& down, Activation activation, std::pair<float, float> clamp,
         const Routing& routing, Tensor& output, bool add) {
        self.add(experts_op(input, norm, scores,
                            {gate, up, down, activation, clamp.first, clamp.second}, routing,
                            output, add));
      },
      "input"_a, "norm"_a.none(), "scores"_a, "gate"_a, "up"_a, "down"_a, "activation"_a, "clamp"_a,
      "routing"_a, "output"_a, "add"_a, nb::keep_alive<1, 5>(), nb::keep_alive<1, 6>(),
      nb::keep_alive<1, 7>());
}

void bind_recurrences(nb::class_<Plan>& plan) {
  plan.def(
      "convolve",
      [](Plan& self, Tensor& input, Tensor& output, size_t state, int taps, int dilation,
         const Vector& weight, const Vector& bias, Activation activation) {
        self.add(convolve_op(
            self.context(), {state, taps, dilation, to_vector(weight), to_vector(bias), activation},
            input, output));
      },
      "input"_a, "output"_a, "state"_a, "taps"_a, "dilation"_a, "weight"_a.none(), "bias"_a.none(),
      "activation"_a);
  plan.def("delta_rule",
           [](Plan& self, Tensor& qkv, Tensor& beta, Tensor& alpha, Tensor& output, size_t state,
              int key_heads, int value_heads, int key_dim, int value_dim, bool tiled,
              const Floats& rates, bool log_rates, const Floats& bias) {
             self.add(delta_rule_op(self.context(),
                                    {state, key_heads, value_heads, key_dim, value_dim, tiled,
                                     to_vector(rates), log_rates, to_vector(bias)},
                                    qkv, beta, alpha, output));
           });
}

void bind_attention(nb::class_<Plan>& plan) {
  plan.def(
      "attend",
      [](Plan& self, Tensor& queries, Tensor* keys, Tensor* values, Tensor& output, int group,
         int layer, const Rotary& rotary, float scale, float cap, std::optional<Norm> query_norm,
         std::optional<Norm> key_norm, std::optional<Norm> value_norm, const Vector& sinks,
         std::pair<float, int> temperature, Tensor* selection, int block_size, int ahead) {
        self.add(
            attend_op(self.context(),
                      {group, layer, scale, cap, query_norm, key_norm, value_norm, to_vector(sinks),
                       temperature.first, temperature.second, selection, block_size, ahead},
                      rotary, queries, keys, values, output));
      },
      "queries"_a, "keys"_a.none(), "values"_a.none(), "output"_a, "group"_a, "layer"_a, "rotary"_a,
      "scale"_a, "cap"_a = 0.0f, "query_norm"_a = nb::none(), "key_norm"_a = nb::none(),
      "value_norm"_a = nb::none(), "sinks"_a = nb::none(), "temperature"_a = std::pair(0.0f, 1),
      "selection"_a = nb::none(), "block_size"_a = 0, "ahead"_a = -1);
  plan.def("select_blocks", [](Plan& self, Tensor& queries, Tensor& keys, Tensor& output, int group,
                               int layer, const Rotary& query_rotary, const Rotary& key_rotary,
                               const Norm& query_norm, const Norm& key_norm, int block_size) {
    self.add(select_blocks_op(self.context(), {group, layer, query_norm, key_norm, block_size},
                              query_rotary, key_rotary, queries, keys, output));
  });
}

}  // namespace

// Each method keeps the weights that it is given alive for as long as the plan.
void bind_recording(nb::module_& m, nb::class_<Plan>& plan) {
  nb::enum_<Activation>(m, "Activation")
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("sigmoid", Activation::sigmoid)
      .value("identity", Activation::identity)
      .value("gelu", Activation::gelu)
      .value("tanh", Activation::tanh);
  nb::enum_<RowSet>(m, "RowSet")
      .value("all", RowSet::all)
      .value("outputs", RowSet::outputs)
      .value("logits", RowSet::logits)
      .value("hidden_states", RowSet::hidden_states)
      .value("none", RowSet::none);
  nb::class_<LowRank>(m, "LowRank")
      .def(nb::init<const Matrix&, const Matrix&, float>(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>());
  nb::class_<Linear>(m, "Linear")
      .def(
          "__init__",
          [](Linear* self, const Matrix& matrix, const std::optional<Floats>& bias,
             Adapters adapters) {
            new (self) Linear{matrix, to_vector(bias), std::move(adapters)};
          },
          "matrix"_a, "bias"_a.none(), "adapters"_a = nb::tuple(), nb::keep_alive<1, 2>(),
          nb::keep_alive<1, 4>());

  nb::class_<Norm>(m, "Norm").def(
      "__init__",
      [](Norm* self, const Floats& weight, const std::optional<Floats>& bias, float epsilon,
         bool centred) { new (self) Norm{to_vector(weight), to_vector(bias), epsilon, centred}; },
      "weight"_a, "bias"_a.none(), "epsilon"_a, "centred"_a);
  nb::class_<Tensor>(m, "Tensor");
  nb::class_<Rotary>(m, "Rotary");

  plan.def("add_tensor", &Plan::add_tensor, nb::rv_policy::reference_internal);
  plan.def("add_rotary", &Plan::add_rotary, "frequencies"_a, "magnitude"_a, "shift"_a = 0,
           "axes"_a = std::vector<int>(), "parts"_a = 1, nb::rv_policy::reference_internal);
  plan.def("finish", &Plan::finish, "logits"_a, "hidden_states"_a = nb::none(),
           "sampled_states"_a = nb::none());
  plan.def(
      "embed",
      [](Plan& self, const Matrix& table, float scale, std::optional<Matrix> positions,
         Tensor& output, bool previous, Adapters adapters) {
        self.add(embed_op(table, scale, positions, output, previous, std::move(adapters)));
      },
      "table"_a, "scale"_a, "positions"_a.none(), "output"_a, "previous"_a = false,
      "adapters"_a = nb::tuple(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 4>(),
      nb::keep_alive<1, 7>());
  plan.def("allow_adapters", &Plan::allow_adapters);
  plan.def("select_rows", [](Plan& self, Tensor& input, Tensor& output) {
    self.add(select_rows_op(input, output));
  });
  plan.def(
      "norm",
      [](Plan& self, Tensor& input, const Norm& norm, Tensor& output, bool add, int size) {
        self.add(norm_op(input, norm, output, add, size));
      },
      "input"_a, "norm"_a, "output"_a, "add"_a = false, "size"_a = 0);
  plan.def(
      "project",
      [](Plan& self, Tensor& input, std::optional<Norm> norm, std::vector<Linear> linears,
         std::vector<Tensor*> outputs, float scale, float cap, bool add) {
        for (const Tensor* output : outputs) require(output, "no such tensor");
        self.add(project_op(input, norm, linears, outputs, {scale, cap, add}));
      },
      "input"_a, "norm"_a.none(), "linears"_a, "outputs"_a, "scale"_a = 1.0f, "cap"_a = 0.0f,
      "add"_a = false, nb::keep_alive<1, 4>());
  plan.def(
      "ffn_up",
      [](Plan& self, Tensor& input, std::optional<Norm> norm, std::optional<Linear> gate,
         const Linear& up, Activation activation,
         Tensor& output) { self.add(ffn_up_op(input, norm, gate, up, activation, output)); },
      "input"_a, "norm"_a.none(), "gate"_a.none(), "up"_a, "activation"_a, "output"_a,
      nb::keep_alive<1, 4>(), nb::keep_alive<1, 5>());
  bind_attention(plan);
  bind_experts(m, plan);
  bind_recurrences(plan);
  bind_rowwise(plan);
  bind_tables(m, plan);
}

}  // namespace forerun
