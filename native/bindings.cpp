// The Python bindings of the core. Its types are in _native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "bandwidth.h"
#include "dispatch.h"
#include "gptq.h"
#include "pack.h"
#include "plan.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace forerun;

namespace {

using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using WritableBytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Floats = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using WritableFloats = nb::ndarray<float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Words = nb::ndarray<const uint32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using FloatRows = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

std::vector<float> to_vector(const std::optional<Floats>& floats) {
  return floats ? std::vector(floats->data(), floats->data() + floats->size())
                : std::vector<float>();
}

std::vector<int> to_ints(nb::handle list) {
  return list.is_none() ? std::vector<int>() : nb::cast<std::vector<int>>(list);
}

void read_sample(nb::handle from, Span& span) {
  span.sampler = nb::cast<Sampler*>(from.attr("sampler"));
  if (nb::object draft = from.attr("draft"); !draft.is_none()) {
    span.guesses = to_ints(draft.attr("tokens"));
    span.parents = to_ints(draft.attr("parents"));
    span.lookahead_rows = nb::cast<int>(draft.attr("lookahead_rows"));
  }
  if (nb::object masks = from.attr("masks"); !masks.is_none()) {
    const auto bytes = nb::cast<nb::bytes>(masks);
    span.masks.resize(bytes.size() / sizeof(uint32_t));
    std::memcpy(span.masks.data(), bytes.data(), span.masks.size() * sizeof(uint32_t));
  }
  span.top_logprobs = nb::cast<std::optional<int>>(from.attr("top_logprobs")).value_or(-1);
}

// Reads the Python Span of the backend protocol.
Span to_span(nb::handle from) {
  Span span;
  span.tables = nb::cast<std::vector<std::vector<int>>>(from.attr("tables"));
  span.start = nb::cast<int>(from.attr("start"));
  span.tokens = to_ints(from.attr("tokens"));
  span.positions = to_ints(from.attr("positions"));
  span.bounds = to_ints(from.attr("bounds"));
  const nb::object want = from.attr("want");
  if (want.is_none()) return span;
  const auto kind = nb::cast<std::string>(want.attr("kind"));
  if (kind == "sample") {
    span.want = Want::sample;
    read_sample(want, span);
    return span;
  }
  span.read_rows = nb::cast<int>(want.attr("rows"));
  if (kind == "scores") {
    span.want = Want::scores;
    span.targets = to_ints(want.attr("targets"));
    span.top_logprobs = nb::cast<int>(want.attr("top_logprobs"));
  } else {
    require(kind == "logits" || kind == "hidden_states", "no such result");
    span.want = kind == "logits" ? Want::logits : Want::hidden_states;
  }
  return span;
}

std::vector<Span> to_spans(const nb::list& from) {
  std::vector<Span> spans;
  for (nb::handle span : from) spans.push_back(to_span(span));
  return spans;
}

void bind_weights(nb::module_& m) {
  nb::enum_<Format>(m, "Format")
      .value("q4", Format::q4)
      .value("q5", Format::q5)
      .value("q8", Format::q8)
      .value("q4k", Format::q4k)
      .value("q5k", Format::q5k)
      .value("q6k", Format::q6k)
      .value("f16", Format::f16)
      .value("bf16", Format::bf16)
      .value("f32", Format::f32);
  nb::enum_<Source>(m, "Source")
      .value("F32", Source::f32)
      .value("F16", Source::f16)
      .value("BF16", Source::bf16)
      .value("Q4_0", Source::q4_0)
      .value("Q5_0", Source::q5_0)
      .value("Q8_0", Source::q8_0)
      .value("Q4_K", Source::q4_k)
      .value("Q5_K", Source::q5_k)
      .value("Q6_K", Source::q6_k);

  m.def("exact_format", [](Source source) { return shape_of(source).exact; });
  m.def("can_pack", &can_pack);
  m.def("packed_bytes", &packed_bytes);
  m.def(
      "pack",
      [](Team& team, const Bytes& data, Source source, int rows, int columns, Format format,
         const WritableBytes& out) {
        return pack(team, {data.data(), data.size()}, source, rows, columns, format,
                    {out.data(), out.size()});
      },
      WithoutGil());

  nb::class_<Matrix>(m, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, const Bytes& data, Format format, int rows, int columns) {
            require(data.size() == packed_bytes(format, rows, columns), "wrong size for a matrix");
            require(uintptr_t(data.data()) % 4 == 0, "the matrix is not aligned");
            new (self) Matrix{data.data(), format, rows, columns};
          },
          "data"_a.noconvert(), "format"_a, "rows"_a, "columns"_a, nb::keep_alive<1, 2>())
      .def_ro("rows", &Matrix::rows)
      .def_ro("columns", &Matrix::columns);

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
}

void bind_sampling(nb::module_& m) {
  nb::class_<Sampler>(m, "Sampler")
      .def("__init__",
           [](Sampler* self, int vocab_size, nb::handle settings, const std::vector<int>& prompt) {
             const auto number = [&](const char* name) {
               return nb::cast<float>(settings.attr(name));
             };
             new (self)
                 Sampler(vocab_size,
                         {number("temperature"), nb::cast<int>(settings.attr("top_k")),
                          number("top_p"), number("min_p"), number("repetition_penalty"),
                          number("frequency_penalty"), number("presence_penalty"),
                          nb::cast<std::vector<std::pair<int, float>>>(settings.attr("logit_bias")),
                          nb::cast<uint64_t>(settings.attr("noise_seed"))},
                         prompt);
           })
      .def("push", &Sampler::push)
      .def("rewind", &Sampler::rewind);

  nb::class_<Outcome>(m, "Outcome")
      .def_ro("tokens", &Outcome::tokens)
      .def_ro("lookahead_tokens", &Outcome::lookahead_tokens)
      .def_ro("broken", &Outcome::broken)
      .def_ro("sample_seconds", &Outcome::sample_seconds)
      .def_ro("first_output", &Outcome::first_output)
      .def_prop_ro("logprobs", [](const Outcome& outcome) {
        nb::list entries;
        for (const Logprob& entry : outcome.logprobs) {
          entries.append(nb::make_tuple(entry.value, entry.top));
        }
        return entries;
      });
}

// Samples from rows of logits that another runtime computed.
struct Chooser {
  const Kernels& kernels;
  SamplerScratch scratch;
};

void bind_chooser(nb::module_& m) {
  nb::class_<Chooser>(m, "Chooser")
      .def("__init__", [](Chooser* self,
                          const std::string& isa) { new (self) Chooser{kernels_named(isa), {}}; })
      .def(
          "choose",
          [](Chooser& self, const Sampler& sampler, const WritableFloats& logits,
             const std::optional<Words>& mask) {
            const int vocab_size = sampler.vocab_size();
            require(logits.size() == size_t(vocab_size), "the sampler has another vocabulary");
            require(!mask || mask->size() == size_t(ceil_div(vocab_size, 32)), "wrong mask size");
            self.scratch.fit(vocab_size);
            return sampler.choose(self.kernels, logits.data(), mask ? mask->data() : nullptr,
                                  self.scratch);
          },
          "sampler"_a, "logits"_a.noconvert(), "mask"_a.none())
      .def("logprob", [](Chooser& self, const Floats& logits, int token, int top) {
        const int vocab_size = int(logits.size());
        require(0 <= token && token < vocab_size && top >= 0, "token out of range");
        self.scratch.fit(vocab_size);
        Logprob entry =
            logprob_of(self.kernels, logits.data(), vocab_size, token, top, self.scratch);
        return std::pair(entry.value, std::move(entry.top));
      });
}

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

void bind_plan(nb::module_& m) {
  nb::class_<KvCache>(m, "KvCache")
      .def(nb::init<int, int, int, int, int, size_t>())
      .def_static("least_page_bytes", &KvCache::least_page_bytes)
      .def("copy_page", &KvCache::copy_page)
      .def("discard_page", &KvCache::discard_page);

  nb::class_<Plan> plan(m, "Plan");
  bind_recording(m, plan);
  plan.def(
          "__init__",
          [](Plan* self, const std::string& isa, Team& team, const nb::tuple& caches) {
            new (self) Plan(kernels_named(isa), team, nb::cast<std::vector<KvCache*>>(caches));
          },
          nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>())
      .def("set_interrupted", &Plan::set_interrupted)
      .def("run",
           [](Plan& self, const nb::list& from) {
             const std::vector<Span> spans = to_spans(from);
             nb::gil_scoped_release release;
             return self.run(spans);
           })
      .def(
          "copy_results",
          [](Plan& self, RowSet set, int first, const FloatRows& out) {
            for (size_t row = 0; row < out.shape(0); ++row) {
              const std::span<const float> result = self.result(set, first + int(row));
              require(result.size() == out.shape(1), "wrong width for the results");
              std::ranges::copy(result, &out(row, 0));
            }
          },
          "set"_a, "first"_a, "out"_a.noconvert());
}

void bind_gptq(nb::module_& m) {
  nb::class_<GptqQuantizer>(m, "GptqQuantizer")
      .def(
          "__init__",
          [](GptqQuantizer* self, Plan& plan, const nb::list& from, Tensor& input,
             std::optional<Norm> norm, bool positive_scales) {
            const std::vector<Span> spans = to_spans(from);
            nb::gil_scoped_release release;
            new (self) GptqQuantizer(plan.catch_up(spans), input, norm, positive_scales);
          },
          "plan"_a, "spans"_a, "input"_a, "norm"_a.none(), "positive_scales"_a = false,
          nb::keep_alive<1, 2>())
      .def_prop_ro("columns", &GptqQuantizer::columns)
      .def(
          "round",
          [](const GptqQuantizer& self, const Floats& weights, const WritableBytes& out) {
            self.round({weights.data(), weights.size()}, {out.data(), out.size()});
          },
          WithoutGil());
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // a model still open at exit is no fault
  m.attr("PAGE_TOKENS") = kPage;
  m.attr("PANEL_ROWS") = kPanel;

  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });
  nb::class_<Pool>(m, "Pool").def(nb::init<>());
  nb::class_<Team>(m, "Team")
      .def(nb::init<Pool&, int>(), nb::keep_alive<1, 2>(), WithoutGil())
      .def_prop_ro("size", &Team::size);
  m.def(
      "read_bandwidth",
      [](const std::string& isa, Team& team, size_t bytes) {
        return read_bandwidth(kernels_named(isa), team, bytes);
      },
      WithoutGil());

  bind_weights(m);
  bind_sampling(m);
  bind_chooser(m);
  bind_plan(m);
  bind_gptq(m);
}
