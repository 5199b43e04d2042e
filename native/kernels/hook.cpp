// Puts our kernels in front of upstream's.
//
// ggml asks each extra buffer type whether it handles an op. cmake/kernels.cmake makes ggml get the repacking buffer type
// from this file, which wraps it. The wrapper offers each op to our kernels first, and keeps the weights that they support
// from being repacked. ggml asks AMX's buffer type even earlier, so that type is hidden unless the chosen kernels use AMX.
#include <cpuid.h>

#include <cstdlib>
#include <cstring>
#include <iterator>

#include "amx/amx.h"
#include "float_matmul.h"
#include "ggml-backend.h"
#include "kernels.h"
#include "repack.h"

#if defined(LB_AVX512_VNNI) && defined(__AMX_INT8__) && defined(__AVX512VNNI__)
#define LB_AMX
#endif

namespace lb::kernels {
namespace {

// A value of LLAMABIND_KERNELS.
struct choice {
    const char * name;
    kernel & (*matmul)();
    kernel & (*matmul_for_one)(); // for at most one token for each matrix, on average
    const float_matmuls * for_attention;
    bool                  has_amx = false;
};

// The kernels that this backend's instruction set allows. The first is the default. AMX's matmuls are slower than ours, and
// they copy the weights.
constexpr choice choices[] = {
#ifdef LB_AVX512_VNNI
    {"avx512", avx512_matmul, avx512_narrow_matmul, &avx512_float_matmuls},
#endif
#ifdef LB_AVX_VNNI
    {"vnni", vnni_matmul, vnni_matmul, &avx2_float_matmuls},
#endif
    {"avx2", avx2_matmul, avx2_matmul, &avx2_float_matmuls},
    {"upstream", nullptr, nullptr, nullptr, true},
#ifdef LB_AMX
    {"amx", avx512_matmul, avx512_narrow_matmul, &avx512_float_matmuls, true},
#endif
};

// A system may forbid AMX, as some sandboxes do.
const choice * end_of_choices() {
#ifdef LB_AMX
    static const bool is_allowed = ggml_backend_amx_buffer_type();
    return std::end(choices) - (is_allowed ? 0 : 1);
#else
    return std::end(choices);
#endif
}

const choice & chosen() {
    static const choice * const found = [] {
        const char * name  = std::getenv("LLAMABIND_KERNELS");
        const auto   match = std::find_if(choices, end_of_choices(), [&](const choice & one) { return name && std::strcmp(name, one.name) == 0; });
        return match == end_of_choices() ? choices : match;
    }();
    return *found;
}

class before_repacking : public ggml::cpu::extra_buffer_type {
  public:
    explicit before_repacking(void * repacking) : repacking(static_cast<extra_buffer_type *>(repacking)) {}

    bool supports_op(ggml_backend_dev_t device, const ggml_tensor * op) override {
        return !has_matmul_for(op->src[0]) && repacking->supports_op(device, op);
    }

    ggml::cpu::tensor_traits * get_tensor_traits(const ggml_tensor * op) override {
        for (kernel * one : ours) {
            if (one->accepts(op)) {
                return one == matmul && ggml_nrows(op) <= op->src[0]->ne[2] ? matmul_for_one : one;
            }
        }
        return repacking->get_tensor_traits(op);
    }

  private:
    extra_buffer_type * repacking;
    kernel * const      matmul = &chosen().matmul(), * const matmul_for_one = &chosen().matmul_for_one();
    kernel * const      ours[7] = {&mean(), matmul, &attention(), &delta_net(), &convolution(), &activation(), &row_ops()};
};

} // namespace

bool reads_best_in_order() {
    static const bool is_zen5_or_later = [] {
        unsigned highest, vendor, signature, unused[2];
        __cpuid(0, highest, vendor, unused[0], unused[1]);
        __cpuid(1, signature, highest, unused[0], unused[1]);
        return vendor == signature_AMD_ebx && (signature >> 8 & 0xf) + (signature >> 20 & 0xff) >= 0x1a; // the family
    }();
    return is_zen5_or_later;
}

const float_matmuls & chosen_matmuls() { return *chosen().for_attention; }

} // namespace lb::kernels

ggml_backend_buffer_type_t lb_repack_buffer_type() {
    static const ggml_backend_buffer_type_t type = [] {
        const ggml_backend_buffer_type_t upstream = ggml_backend_cpu_repack_buffer_type();
        if (lb::kernels::chosen().matmul) {
            upstream->context = new lb::kernels::before_repacking(upstream->context);
        }
        return upstream;
    }();
    return type;
}

#ifdef LB_AMX
ggml_backend_buffer_type_t lb_amx_buffer_type() { return lb::kernels::chosen().has_amx ? ggml_backend_amx_buffer_type() : nullptr; }
#endif

// For `doctor` and `bench`.
extern "C" {

GGML_BACKEND_API const char * lb_kernels_in_use() { return lb::kernels::chosen().name; }

// Returns null if the index is past the last choice.
GGML_BACKEND_API const char * lb_kernels_available(int index) {
    return index < lb::kernels::end_of_choices() - lb::kernels::choices ? lb::kernels::choices[index].name : nullptr;
}
}
