// The matmuls in AVX-VNNI.
#define LB_VARIANT vnni
#include "vnni.h"

lb::kernels::kernel & lb::kernels::vnni_matmul() { return singleton<vnni::matmul_kernel<vnni::vnni_dot>>(); }
