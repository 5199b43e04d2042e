// Opening backends and model files.
#include <cstdio>
#include <unordered_set>

#include "assertions.h"
#include "ggml-cpp.h"
#include "guard.h"
#include "remote.h"

namespace {

// Another thread reads `done` and sets `stop`, so no native thread has to call Python.
struct progress {
    volatile int32_t * stop;
    volatile float *   done;

    // Returns whether to go on.
    bool advance(float fraction) const {
        if (done) {
            *done = fraction;
        }
        return !*stop;
    }
};

// llama.cpp asserts that tokens are distinct.
void check_vocabulary(const gguf_context * gguf) {
    const int64_t key = gguf_find_key(gguf, "tokenizer.ggml.tokens");
    if (key < 0 || gguf_get_kv_type(gguf, key) != GGUF_TYPE_ARRAY || gguf_get_arr_type(gguf, key) != GGUF_TYPE_STRING) {
        return;
    }
    const size_t n = gguf_get_arr_n(gguf, key);
    std::unordered_set<std::string_view> seen(n);
    for (size_t i = 0; i < n; i++) {
        const std::string_view token = gguf_get_arr_str(gguf, key, i);
        if (!token.empty() && !seen.insert(token).second) {
            throw lb::failure(LB_INVALID, "its vocabulary holds token " + std::to_string(i) + " twice");
        }
    }
}

} // namespace

ggml_backend_reg_t lb_backend_start(ggml_backend_reg_t (*init)(void)) {
    const lb::assertions_throw scope;
    return lb::guard_new([&] {
        const ggml_backend_reg_t registry = init();
        lb::check_api_version(registry);
        // CUDA says only in the log why it has no device.
        return registry && !ggml_backend_reg_dev_count(registry) && !lb::logged_errors().empty() ? nullptr : registry;
    });
}

gguf_context * lb_gguf_open(const char * path) {
    const lb::assertions_throw scope;
    return lb::guard_new([&] {
        gguf_context_ptr gguf(gguf_init_from_file(path, {/* no_alloc */ true, nullptr}));
        if (gguf) {
            check_vocabulary(gguf.get());
        }
        return gguf.release();
    });
}

lb_fields lb_gguf_tensors(const gguf_context * gguf) {
    lb::fields out;
    lb::guard([&] {
        for (int64_t i = 0; i < gguf_get_n_tensors(gguf); i++) {
            const int64_t * shape = gguf_get_tensor_ne(gguf, i);
            const int64_t   row[] = {
                gguf_get_tensor_type(gguf, i),
                int64_t(gguf_get_data_offset(gguf) + gguf_get_tensor_offset(gguf, i)),
                int64_t(gguf_get_tensor_size(gguf, i)),
                shape[0], shape[1], shape[2], shape[3],
            };
            out.add(gguf_get_tensor_name(gguf, i)).add({reinterpret_cast<const char *>(row), sizeof row});
        }
    });
    return out;
}

llama_model * lb_model_load(const char ** paths, size_t n_paths, llama_model_params params, int32_t * stop) {
    progress state{stop, static_cast<float *>(params.progress_callback_user_data)};
    params.progress_callback = [](float done, void * state) { return static_cast<progress *>(state)->advance(done); };
    params.progress_callback_user_data = &state;
    const lb::assertions_throw scope;
    return lb::guard_new([&] {
        lb::note_loading(params);
        return llama_model_load_from_splits(paths, n_paths, params);
    });
}

llama_adapter_lora * lb_adapter_load(llama_model * model, const char * path) {
    const lb::assertions_throw scope;
    return lb::guard_new([&] { return llama_adapter_lora_init(model, path); });
}

int32_t lb_quantize(const char * source, const char * target, const llama_model_quantize_params * params,
                    int32_t * stop, float * done) {
    // The quantizer has no callback, but it logs a line before each tensor, while no worker runs.
    const std::function<void(const char *)> observer = [state = progress{stop, done}](const char * text) {
        int index = 0, count = 0;
        if (sscanf(text, "[%d/%d]", &index, &count) == 2 && count > 0 && !state.advance(float(index - 1) / count)) {
            throw std::runtime_error("it was cancelled");
        }
    };
    lb::observe_log(&observer);
    const int32_t status = lb::guard([&] {
        if (llama_model_quantize(source, target, params) != 0) {
            throw lb::failure(LB_FAILED, "");
        }
    });
    lb::observe_log(nullptr);
    return status;
}
