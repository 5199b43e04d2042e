// Where a model's memory goes, from upstream's own accounting.
#include <algorithm>

#include "assertions.h"
#include "fit.h"
#include "ggml-cpp.h"
#include "guard.h"
#include "llama-model.h"

int32_t lb_measure(const char ** paths, size_t n_paths, const llama_model_params * model,
                   const llama_context_params * context, lb_fields * places) {
    const lb::assertions_throw scope;
    return lb::guard([&] {
        const auto rows = common_fit_measure({paths, paths + n_paths}, model, context, nullptr, nullptr, GGML_LOG_LEVEL_ERROR);
        lb::fields out;
        for (const auto & row : rows) {
            const int64_t sizes[] = {int64_t(row.model), int64_t(row.context), int64_t(row.compute)};
            out.add(row.kind == row.DEVICE ? row.name : "").add({reinterpret_cast<const char *>(sizes), sizeof sizes});
        }
        *places = out;
    }, LB_INVALID);
}

int32_t lb_fit(const char ** paths, size_t n_paths, llama_model_params * model, llama_context_params context,
               size_t * margins, float * tensor_split, llama_model_tensor_buft_override * overrides) {
    const lb::assertions_throw scope;
    return lb::guard([&] {
        const auto status = common_fit_params({paths, paths + n_paths}, model, &context, tensor_split, overrides,
                                              margins, context.n_ctx, nullptr, GGML_LOG_LEVEL_ERROR);
        if (status != COMMON_PARAMS_FIT_STATUS_SUCCESS) {
            throw lb::failure(LB_FAILED, "");
        }
    });
}

int32_t lb_device_memory(ggml_backend_dev_t device, size_t * free, size_t * total) {
    const lb::assertions_throw scope;
    return lb::guard([&] { ggml_backend_dev_memory(device, free, total); });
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

lb_fields lb_layer_devices(const llama_model * model) {
    lb::fields out;
    lb::guard([&] {
        // A layer counts as on a GPU if any of it is, since its experts may stay in RAM.
        std::vector<const char *> names(llama_model_n_layer(model), "");
        for (const auto & [name, tensor] : model->tensors_by_name) {
            size_t layer;
            if (sscanf(name.c_str(), "blk.%zu.", &layer) != 1 || layer >= names.size() || *names[layer]) {
                continue;
            }
            const bool placed = tensor->buffer && !ggml_backend_buffer_is_host(tensor->buffer);
            const auto device = placed ? ggml_backend_buft_get_device(ggml_backend_buffer_get_type(tensor->buffer)) : nullptr;
            if (device && ggml_backend_dev_type(device) != GGML_BACKEND_DEVICE_TYPE_CPU) {
                names[layer] = ggml_backend_dev_name(device);
            }
        }
        for (const char * name : names) {
            out.add(name);
        }
    });
    return out;
}
