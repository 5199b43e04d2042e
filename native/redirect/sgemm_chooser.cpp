// A second copy of upstream's matrix kernels, compiled with prefetches, and the choice between the two.
#define llamafile_sgemm sgemm_prefetching
#include "llamafile/sgemm.cpp"
#undef llamafile_sgemm

extern "C" decltype(sgemm_prefetching) sgemm_plain, llamafile_sgemm;

bool llamafile_sgemm(const ggml_compute_params * params, int64_t m, int64_t n, int64_t k, const void * a, int64_t lda,
                     const void * b, int64_t ldb, void * c, int64_t ldc, int a_type, int b_type, int c_type) {
    // The float kernels lose by prefetching when they have many tokens (n) or long rows (k).
    const bool gains = ggml_is_quantized(ggml_type(a_type)) || (n <= 8 && k <= 2048);
    return (gains ? sgemm_prefetching : sgemm_plain)(params, m, n, k, a, lda, b, ldb, c, ldc, a_type, b_type, c_type);
}
