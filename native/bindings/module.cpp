// The Python module, with the bindings that run a step.
#include <cstring>

#include "bandwidth.h"
#include "bindings/bindings.h"
#include "dispatch.h"
#include "gptq.h"
#include "plan.h"

using namespace forerun;

namespace {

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
  span.offsets = to_ints(from.attr("offsets"));
  for (nb::handle pair : from.attr("supplied")) {
    // Not converted, so the Python span owns the floats.
    const auto rows = nb::cast<ConstFloatRows>(pair[1], false);
    span.supplied.push_back(
        {nb::cast<int>(pair[0]), int(rows.shape(0)), int(rows.shape(1)), rows.data()});
  }
  span.state = nb::cast<int>(from.attr("state"));
  span.adapter = nb::cast<int>(from.attr("adapter"));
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
      .def_ro("sampled_rows", &Outcome::sampled_rows)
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

void bind_plan(nb::module_& m) {
  nb::enum_<KvFormat>(m, "KvFormat").value("f16", KvFormat::f16).value("q8", KvFormat::q8);
  nb::class_<KvCache>(m, "KvCache")
      .def(nb::init<int, int, int, int, int, size_t, KvFormat>())
      .def_static("least_page_bytes", &KvCache::least_page_bytes)
      .def("copy_page", &KvCache::copy_page)
      .def("commit_page",
           [](KvCache& self, int page) {
             require(0 <= page && page < self.pages, "page out of range");
             self.commit_page(page);
           })
      .def("discard_page", &KvCache::discard_page)
      .def(
          "memory",
          [](KvCache& self) {
            const std::span<uint8_t> all = self.memory();
            return nb::ndarray<nb::memview, uint8_t, nb::ndim<1>>(all.data(), {all.size()});
          },
          nb::rv_policy::reference_internal);

  nb::class_<Plan> plan(m, "Plan");
  bind_recording(m, plan);
  plan.def(
          "__init__",
          [](Plan* self, const std::string& isa, Team& team, const nb::tuple& caches,
             const std::optional<FloatRows>& states) {
            new (self) Plan(kernels_named(isa), team, nb::cast<std::vector<KvCache*>>(caches),
                            states ? States{states->data(), states->shape(1), int(states->shape(0))}
                                   : States{});
          },
          "isa"_a, "team"_a, "caches"_a, "states"_a.noconvert() = nb::none(),
          nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>(), nb::keep_alive<1, 5>())
      .def("set_interrupted", &Plan::set_interrupted)
      .def("run",
           [](Plan& self, const nb::list& from) {
             const std::vector<Span> spans = to_spans(from);
             nb::gil_scoped_release release;
             return self.run(spans);
           })
      .def("encode",
           [](Plan& self, const nb::list& from) {
             const std::vector<Span> spans = to_spans(from);
             nb::gil_scoped_release release;
             return self.encode(spans);
           })
      .def(
          "copy_rows",
          [](Plan&, Tensor& tensor, const FloatRows& out) {
            require(out.shape(1) == size_t(tensor.width) &&
                        out.shape(0) * tensor.stride() <= tensor.data.size(),
                    "wrong shape for the rows");
            for (int row = 0; row < int(out.shape(0)); ++row) {
              std::copy_n(tensor.row(row), tensor.width, &out(row, 0));
            }
          },
          "tensor"_a, "out"_a.noconvert())
      .def(
          "copy_sampled_state",
          [](Plan& self, int row, const WritableFloats& out) {
            const std::span<const float> state = self.sampled_state(row);
            require(state.size() == out.size(), "wrong width for the results");
            std::ranges::copy(state, out.data());
          },
          "row"_a, "out"_a.noconvert())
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
  m.attr("PORTABLE_FUSES") = kPortableFuses;
  m.attr("PANEL_ROWS") = kPanel;

  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });
  nb::class_<Pool>(m, "Pool").def(nb::init<>());
  nb::class_<Team>(m, "Team")
      .def(nb::init<Pool&, int, bool>(), "pool"_a, "size"_a, "yields"_a = false,
           nb::keep_alive<1, 2>(), WithoutGil())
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
  bind_draft_head(m);
  bind_gptq(m);
}
