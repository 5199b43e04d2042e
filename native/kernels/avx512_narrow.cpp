// The matmuls in AVX-512 with VNNI, on 256-bit vectors. One token is limited by memory, which is read faster eight rows at
// a time than sixteen. The results are the same as those of avx512.cpp, bit for bit.
#define LB_VARIANT narrow
#include "vnni.h"

lb::kernels::kernel & lb::kernels::avx512_narrow_matmul() { return singleton<narrow::matmul_kernel<narrow::vnni_dot>>(); }
