// Functions that need a loaded model's tensors. This is the only file that uses llama_model's private members.
#include <algorithm>
#include <cstdio>

#include "guard.h"
#include "kernels/annotations.h"
#include "llama-model.h"

bool lb_has_mtp(const llama_model * model) {
    // An architecture that cannot run its MTP layers does not load them.
    const auto & tensors = model->tensors_by_name;
    return std::any_of(tensors.begin(), tensors.end(), [](const auto & entry) {
        return entry.first.find(".nextn.eh_proj") != std::string::npos;
    });
}

void lb_mark_encoder(llama_model * model) {
    for (const auto & [name, tensor] : model->tensors_by_name) {
        lb::kernels::mark_encoder_weights(tensor);
    }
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
