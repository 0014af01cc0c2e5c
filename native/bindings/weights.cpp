// The bindings of weight formats, and of packing.
#include "bindings/bindings.h"
#include "pack.h"
#include "support.h"

namespace forerun {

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
}

}  // namespace forerun
