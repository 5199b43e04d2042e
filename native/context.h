#pragma once

#include <memory>
#include <vector>

#include "adaptive_threadpool.h"
#include "guard.h"
#include "llama-cpp.h"

// Members are freed last to first, which is the order llama.cpp needs.
struct lb_context {
    std::shared_ptr<lb::adaptive_threadpool> threadpool;
    // The last is attached. ggml still touches the one before, in the first graph after a change.
    std::vector<std::shared_ptr<ggml_threadpool>> pools;

    llama_context_ptr                raw;
    std::shared_ptr<llama_batch_ext> batch;
    int32_t *                        stop;
    int32_t                          cpus;
    size_t                           max_outputs;
    int32_t                          n_vocab;
    std::vector<int32_t>             outputs; // the batch index of each output of the last step
    bool                             strong_adapters = false;
    bool                             attends_on_cpu  = false;
    bool                             reads_whole_cache = false;
    std::string                      device_error; // why its GPU failed, after which nothing runs

    // Has llama.cpp use the threads that the pool has now.
    void attach();
    // Runs the filled batch, or throws lb::failure.
    void process(bool wait = true);
    // Runs `work`, which gives a code of llama_process, and may wait for the GPUs. Throws lb::failure.
    void compute(const std::function<int32_t()> & work, bool wait = true);
    // Clears what a step left in the cache that is not finite, and throws the lb::failure for it.
    [[noreturn]] void fail_not_finite();
    // Throws the lb::failure for a code of llama_process.
    static void check(int32_t code);
};
