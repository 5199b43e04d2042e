// The AVX-512 VNNI matmuls on 256-bit vectors, for batches of one token. Those are limited by memory bandwidth, and reading
// eight rows at a time is faster than reading sixteen. The results equal those of avx512.cpp, bit for bit.
#define LB_VARIANT narrow
#include "vnni.h"

lb::kernels::kernel & lb::kernels::avx512_narrow_matmul() { return singleton<narrow::matmul_kernel<narrow::vnni_dot>>(); }
