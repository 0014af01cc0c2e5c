// The bindings of weight formats, and of packing.
#include "bindings/bindings.h"
#include "pack.h"
#include "support.h"

namespace forerun {

void bind_weights(nb::module_& m) {
  nb::enum_<Format>(m, "Format")
      .value("q2", Format::q2)
      .value("q4", Format::q4)
      .value("q5", Format::q5)
      .value("q8", Format::q8)
      .value("q4_1", Format::q4_1)
      .value("q5_1", Format::q5_1)
      .value("q2k", Format::q2k)
      .value("q3k", Format::q3k)
      .value("q4k", Format::q4k)
      .value("q5k", Format::q5k)
      .value("q6k", Format::q6k)
      .value("iq1_s", Format::iq1_s)
      .value("iq1_m", Format::iq1_m)
      .value("iq2_xxs", Format::iq2_xxs)
      .value("iq2", Format::iq2)
      .value("iq3_xxs", Format::iq3_xxs)
      .value("iq3_s", Format::iq3_s)
      .value("iq4_nl", Format::iq4_nl)
      .value("iq4_xs", Format::iq4_xs)
      .value("mxfp4", Format::mxfp4)
      .value("nvfp4", Format::nvfp4)
      .value("f16", Format::f16)
      .value("bf16", Format::bf16)
      .value("f32", Format::f32);
  nb::enum_<Source> sources(m, "Source");
  for (int i = 0; i < kSources; ++i) sources.value(kSourceShapes[i].name, Source(i));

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
