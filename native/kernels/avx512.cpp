// The products in AVX-512 with VNNI. Only the panels use its whole width, since a step of few tokens waits for memory.
#include "float_product.h"
#include "vnni.h"

namespace lb::kernels {
namespace {

template <class Format> struct avx512_dot : vnni<Format, 8> {};

template <class Format> struct avx512_band : vnni<Format, 16> {};

} // namespace

kernel & avx512_matmul() { return only<matmul<avx512_dot, avx512_band>>(); }

void avx512_float_product(matrix a, matrix b, int n_rows, int depth, int width, matrix c) { add_product<16>(a, b, n_rows, depth, width, c); }

} // namespace lb::kernels
