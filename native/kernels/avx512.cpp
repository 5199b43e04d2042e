// The products in AVX-512 with VNNI. Only the panels use its whole width, since a step of few tokens waits for memory.
#include "vnni.h"

namespace lb::kernels {
namespace {

template <class Format> struct avx512_dot : vnni<8> {};

template <class Format> struct avx512_band : vnni<16> {};

} // namespace

kernel & avx512_matmul() { return only<matmul<avx512_dot, avx512_band>>(); }

} // namespace lb::kernels
