// The bindings with which Python records a plan.
#include "bindings/bindings.h"
#include "plan.h"

namespace forerun {

// Each method keeps the weights that it is given alive for as long as the plan.
void bind_recording(nb::module_& m, nb::class_<Plan>& plan) {
  nb::enum_<Activation>(m, "Activation")
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh);
  nb::enum_<RowSet>(m, "RowSet")
      .value("all", RowSet::all)
      .value("outputs", RowSet::outputs)
      .value("logits", RowSet::logits)
      .value("hidden_states", RowSet::hidden_states);
  nb::class_<Linear>(m, "Linear")
      .def(
          "__init__",
          [](Linear* self, const Matrix& matrix, const std::optional<Floats>& bias) {
            new (self) Linear{matrix, to_vector(bias)};
          },
          "matrix"_a, "bias"_a.none(), nb::keep_alive<1, 2>());

  nb::class_<Norm>(m, "Norm").def(
      "__init__",
      [](Norm* self, const Floats& weight, const std::optional<Floats>& bias, float epsilon,
         bool centred) { new (self) Norm{to_vector(weight), to_vector(bias), epsilon, centred}; },
      "weight"_a, "bias"_a.none(), "epsilon"_a, "centred"_a);
  nb::class_<Tensor>(m, "Tensor");
  nb::class_<Rotary>(m, "Rotary");

  plan.def("add_tensor", &Plan::add_tensor, nb::rv_policy::reference_internal);
  plan.def("add_rotary", &Plan::add_rotary, nb::rv_policy::reference_internal);
  plan.def("finish", &Plan::finish, "logits"_a, "hidden_states"_a = nb::none());
  plan.def(
      "embed",
      [](Plan& self, const Matrix& table, float scale, std::optional<Matrix> positions,
         Tensor& output) { self.add(embed_op(table, scale, positions, output)); },
      "table"_a, "scale"_a, "positions"_a.none(), "output"_a, nb::keep_alive<1, 2>(),
      nb::keep_alive<1, 4>());
  plan.def("select_rows", [](Plan& self, Tensor& input, Tensor& output) {
    self.add(select_rows_op(input, output));
  });
  plan.def(
      "norm",
      [](Plan& self, Tensor& input, const Norm& norm, Tensor& output, bool add) {
        self.add(norm_op(input, norm, output, add));
      },
      "input"_a, "norm"_a, "output"_a, "add"_a = false);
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
  plan.def(
      "attend",
      [](Plan& self, Tensor& queries, Tensor& keys, Tensor& values, Tensor& output, int group,
         int layer, const Rotary& rotary, float scale, float cap, std::optional<Norm> query_norm,
         std::optional<Norm> key_norm) {
        self.add(attend_op(self.context(), {group, layer, scale, cap, query_norm, key_norm}, rotary,
                           queries, keys, values, output));
      },
      "queries"_a, "keys"_a, "values"_a, "output"_a, "group"_a, "layer"_a, "rotary"_a, "scale"_a,
      "cap"_a = 0.0f, "query_norm"_a = nb::none(), "key_norm"_a = nb::none());
}

}  // namespace forerun
