#pragma once

#include <memory>
#include <vector>

#include "adaptive_threadpool.h"
#include "guard.h"
#include "llama-cpp.h"

// Members are freed last to first, which is the order llama.cpp needs.
struct lb_context {
    std::shared_ptr<lb::adaptive_threadpool> threadpool;
    // The last pool is the attached one. ggml still accesses the previous pool in the first graph after a change.
    std::vector<std::shared_ptr<ggml_threadpool>> pools;

    llama_context_ptr                raw;
    std::shared_ptr<llama_batch_ext> batch;
    int32_t *                        stop;
    int32_t                          cpus;
    size_t                           max_outputs;
    int32_t                          n_vocab;
    std::vector<int32_t>             outputs; // the batch index of each output of the last step
    bool                             has_large_adapter_scale = false;
    bool                             attends_on_cpu          = false;
    bool                             reads_whole_cache = false;
    std::string                      device_error; // why its GPU failed, after which nothing runs

    // Makes llama.cpp use the pool's current threads.
    void attach();
    // Runs the filled batch, or throws lb::failure.
    void process(bool wait = true);
    // Runs `work`, which returns a llama_process code, and waits for the GPUs if `wait` is set. Throws lb::failure.
    void compute(const std::function<int32_t()> & work, bool wait = true);
    // Clears NaN and infinities from the KV cache, and throws lb::failure(LB_NOT_FINITE).
    [[noreturn]] void fail_not_finite();
    // Throws the lb::failure for a code of llama_process.
    static void check(int32_t code);
};
