// Puts our kernels in front of upstream's.
//
// ggml asks each extra buffer type whether it wants an op. cmake/kernels.cmake has it fetch the repacking
// type from here, where that is wrapped: we answer first, and keep the weights that we multiply from being copied.
#include <cstdlib>
#include <cstring>

#include "ggml-cpu.h"
#include "kernels.h"
#include "repack.h"

namespace lb::kernels {
namespace {

class before_repacking : public ggml::cpu::extra_buffer_type {
  public:
    explicit before_repacking(void * repacking) : repacking(static_cast<extra_buffer_type *>(repacking)) {}

    bool supports_op(ggml_backend_dev_t device, const ggml_tensor * op) override {
        return !multiplies(op->src[0]->type) && repacking->supports_op(device, op);
    }

    ggml::cpu::tensor_traits * get_tensor_traits(const ggml_tensor * op) override {
        return matmul.accepts(op) ? &matmul : attention.accepts(op) ? &attention : repacking->get_tensor_traits(op);
    }

  private:
    extra_buffer_type * repacking;
};

// Where upstream has wider instructions, ours have not been timed against them, and must be asked for.
bool is_on() {
    static const bool on = [] {
        const char * choice = std::getenv("LLAMABIND_KERNELS");
        return choice && *choice ? std::strcmp(choice, "avx2") == 0 : !ggml_cpu_has_avx512() && !ggml_cpu_has_avx_vnni();
    }();
    return on;
}

} // namespace
} // namespace lb::kernels

ggml_backend_buffer_type_t lb_repack_buffer_type() {
    static const ggml_backend_buffer_type_t type = [] {
        const ggml_backend_buffer_type_t upstream = ggml_backend_cpu_repack_buffer_type();
        if (lb::kernels::is_on()) {
            upstream->context = new lb::kernels::before_repacking(upstream->context);
        }
        return upstream;
    }();
    return type;
}

// For `doctor`.
extern "C" __attribute__((visibility("default"))) const char * lb_kernels_in_use() {
    return lb::kernels::is_on() ? "avx2" : "upstream";
}
