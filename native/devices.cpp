// What a device has and can do.
#include "assertions.h"
#include "ggml-cpp.h"
#include "guard.h"

int32_t lb_device_memory(ggml_backend_dev_t device, size_t * free, size_t * total) {
    const lb::assertions_throw scope;
    return lb::guard([&] {
        ggml_backend_dev_memory(device, free, total);
        if (*total == 0 && !lb::logged_errors().empty()) {
            throw lb::failure(LB_DEVICE, "");
        }
    });
}

bool lb_device_can_cache(ggml_backend_dev_t device, ggml_type type) {
    constexpr int64_t      width = 256; // a whole number of blocks of every type
    constexpr int64_t      head  = 128; // the most common size
    const ggml_context_ptr graph(ggml_init({12 * ggml_tensor_overhead(), nullptr, /* no_alloc */ true}));
    const auto matrix   = [&](ggml_type of, int64_t columns, int64_t rows) { return ggml_new_tensor_2d(graph.get(), of, columns, rows); };
    const auto supports = [&](const ggml_tensor * op) { return ggml_backend_dev_supports_op(device, op); };
    bool       can      = false;
    lb::guard([&] {
        ggml_tensor * keys = matrix(type, head, width), * mask = matrix(GGML_TYPE_F16, width, 1);
        can = supports(ggml_set_rows(graph.get(), matrix(type, width, 2), matrix(GGML_TYPE_F32, width, 1), matrix(GGML_TYPE_I64, 1, 1)));
        if (can && ggml_is_quantized(type)) { // only flash attention reads those
            can = supports(ggml_flash_attn_ext(graph.get(), matrix(GGML_TYPE_F32, head, 1), keys, keys, mask, 1, 0, 0));
        }
    });
    return can;
}
