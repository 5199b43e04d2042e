// Upstream's memory accounting, which allocates nothing.
#include "fit.h"
#include "guard.h"

int32_t lb_measure(const char ** paths, size_t n_paths, const llama_model_params * model,
                   const llama_context_params * context, lb_fields * places) {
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
