// The bindings that run a draft head.
#include "draft_head.h"

#include <algorithm>

#include "bindings/bindings.h"

namespace forerun {
namespace {

// Reads the Python HeadRow of the backend protocol.
HeadRow to_row(nb::handle from) {
  const auto number = [&](const char* name) { return nb::cast<int>(from.attr(name)); };
  return {nb::cast<const Sampler*>(from.attr("sampler")),
          nb::cast<std::vector<std::vector<int>>>(from.attr("tables")),
          number("slot"),
          number("token"),
          number("previous_token"),
          number("parent"),
          nb::cast<std::vector<int>>(from.attr("extra_tokens")),
          number("shift")};
}

}  // namespace

void bind_draft_head(nb::module_& m) {
  nb::class_<DraftHead>(m, "DraftHead")
      .def(
          "__init__",
          [](DraftHead* self, Plan& plan, const std::vector<Tensor*>& tensors, const Matrix& output,
             std::vector<int> short_list, int clusters_used, float scale, float cap,
             bool has_cache) {
            require(tensors.size() == 4 && !std::ranges::count(tensors, nullptr),
                    "a head needs four tensors");
            new (self)
                DraftHead(plan, *tensors[0], *tensors[1], *tensors[2], *tensors[3],
                          {output, std::move(short_list), clusters_used, scale, cap}, has_cache);
          },
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 4>())
      .def("run", [](DraftHead& self, const nb::list& from, int count) {
        std::vector<HeadRow> rows;
        for (nb::handle row : from) rows.push_back(to_row(row));
        nb::gil_scoped_release release;
        std::vector<std::vector<std::pair<int, float>>> pairs;
        for (const std::vector<Guess>& guesses : self.run(rows, count)) {
          pairs.emplace_back();
          for (auto [token, chance] : guesses) pairs.back().emplace_back(token, chance);
        }
        return pairs;
      });
}

}  // namespace forerun
