#pragma once

#include <type_traits>

#include "harness/kernels/cpu/loops.hpp"

// One build must run on any x86-64 machine, so each loop is compiled once for each width of vector.

namespace isograd::kernels::cpu {

template <int Floats>
using Width = std::integral_constant<int, Floats>;

#ifdef __x86_64__
template <class Body>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma"), gnu::flatten]] void with_avx512(Body body) {
  body(Width<16>{});
}

template <class Body>
[[gnu::target("avx2,fma"), gnu::flatten]] void with_avx2(Body body) {
  body(Width<8>{});
}
#endif

/// Calls `body(Width)`, with all that it calls compiled for those vectors.
template <class Body>
[[gnu::flatten]] void with_vectors([[maybe_unused]] Vectors vectors, Body body) {
#ifdef __x86_64__
  if (vectors == Vectors::Avx512) return with_avx512(body);
  if (vectors == Vectors::Avx2) return with_avx2(body);
#endif
  body(Width<4>{});
}

}  // namespace isograd::kernels::cpu
