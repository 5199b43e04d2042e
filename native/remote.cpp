// An RPC worker forgets all its graphs when any buffer is freed, yet the client goes on asking for
// them by id, and aborts. So closing one context would end a process that has another.
#include "remote.h"

#include <cstring>
#include <mutex>

#include "ggml-backend-impl.h"
#include "ggml-impl.h"
#include "guard.h"
#include "llama-ext.h"

namespace {

// Every RPC device and backend has the same functions.
decltype(ggml_backend_device_i::init_backend) upstream_init;
decltype(ggml_backend_i::graph_compute)       upstream_compute;
std::mutex                                    mutex;

ggml_status compute(ggml_backend_t backend, ggml_cgraph * graph) {
    ggml_cgraph nameless = *graph;
    nameless.uid         = 0;
    return upstream_compute(backend, &nameless);
}

ggml_backend_t init(ggml_backend_dev_t device, const char * params) {
    ggml_backend_t backend = upstream_init(device, params);
    if (backend) {
        const std::lock_guard lock(mutex);
        upstream_compute = upstream_compute ? upstream_compute : backend->iface.graph_compute;
        backend->iface.graph_compute = compute;
    }
    return backend;
}

} // namespace

void lb::send_whole_graphs(const llama_model * model) {
    for (int i = 0; i < llama_model_n_devices(model); i++) {
        const auto device = llama_model_get_device(model, i);
        if (device->reg && std::strcmp(ggml_backend_reg_name(device->reg), "RPC") == 0) {
            const std::lock_guard lock(mutex);
            if (device->iface.init_backend != init) {
                upstream_init              = device->iface.init_backend;
                device->iface.init_backend = init;
            }
        }
    }
}

void lb::check_api_version(ggml_backend_reg_t registry) {
    if (registry && registry->api_version != GGML_BACKEND_API_VERSION) {
        throw failure(LB_FAILED, "it was built for another version of ggml");
    }
}
