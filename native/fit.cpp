// Estimates the memory of a model and a context, and how much fits on the GPUs, with upstream's own accounting.
#include "fit.h"

#include "assertions.h"
#include "guard.h"

int32_t lb_measure(const char ** paths, size_t n_paths, const llama_model_params * model,
                   const llama_context_params * context, lb_fields * places) {
    const lb::assertions_throw scope;
    return lb::guard([&] {
        lb::note_loading(*model);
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
