// The matmuls in AVX-512 with VNNI.
#define LB_VARIANT avx512
#define LB_SIXTEEN_ROWS
#include "float_matmul.h"
#include "vnni.h"

namespace lb::kernels {

kernel & avx512_matmul() { return singleton<avx512::matmul_kernel<avx512::vnni_dot>>(); }

const float_matmuls avx512_float_matmuls = matmuls_of_size<16>;

} // namespace lb::kernels
