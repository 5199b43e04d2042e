// A llama_context with its thread pool and batch, and the one call that runs a step.
#include "context.h"

#include <algorithm>
#include <cmath>
#include <system_error>

#include "assertions.h"
#include "finite.h"
#include "llama-ext.h"
#include "llama-memory.h"
#include "remote.h"
#include "cpu_gate.h"

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace {

// Above this scale, an adapter may overflow the KV cache. The logits may not show that, because quantizing the activations
// turns NaN into 0.
constexpr float max_trusted_scale = 8;

constexpr int32_t compute_failed = -3; // a code of llama_process

// llama.cpp zeroes a row of logits for every sequence, which makes the memory resident. This releases those pages, and
// Linux supplies zeroed ones again for the rows that are used.
void release_logits([[maybe_unused]] const lb_context & context) {
#ifdef __linux__
    const uintptr_t page  = sysconf(_SC_PAGESIZE);
    const uintptr_t rows  = reinterpret_cast<uintptr_t>(llama_get_logits(context.raw.get()));
    const uintptr_t start = (rows + page - 1) / page * page;
    const uintptr_t end   = (rows + sizeof(float) * context.n_vocab * llama_n_seq_max(context.raw.get())) / page * page;
    if (rows && start < end) {
        madvise(reinterpret_cast<void *>(start), end - start, MADV_DONTNEED);
    }
#endif
}

// When ggml copies a tensor between devices, the copy's name starts with the destination's.
bool copies_keys_to_cpu(ggml_cgraph * graph) {
    ggml_tensor ** nodes = ggml_graph_nodes(graph);
    return std::any_of(nodes, nodes + ggml_graph_n_nodes(graph), [](const ggml_tensor * node) {
        return node->op == GGML_OP_FLASH_ATTN_EXT && std::string_view(node->src[1]->name).rfind("CPU#cache_", 0) == 0;
    });
}

// Only flash attention can be given a list of each sequence's cells. Even then, CUDA and Metal first
// convert all of a cache that is not F16.
bool reads_whole_cache(ggml_cgraph * graph) {
    ggml_tensor ** nodes = ggml_graph_nodes(graph);
    return std::any_of(nodes, nodes + ggml_graph_n_nodes(graph), [](const ggml_tensor * node) {
        if (node->op == GGML_OP_FLASH_ATTN_EXT) {
            return !node->src[5] || node->src[1]->type != GGML_TYPE_F16;
        }
        return node->op == GGML_OP_SOFT_MAX && node->src[1];
    });
}

bool stop_requested(void * stop) { return *static_cast<volatile int32_t *>(stop) != 0; }

// Returns the batch index of the span's last token.
int32_t fill(lb_context & context, const lb_span & span, const llama_token * tokens) {
    int32_t index = -1;
    for (int32_t i = 0; i < span.n_tokens; i++) {
        const llama_pos pos = span.pos + i;
        index               = llama_batch_ext_add_token(context.batch.get(), span.seq, tokens[i]);
        if (index < 0) {
            throw lb::failure(LB_INVALID, "the batch is too large, or contains an unknown token or sequence");
        }
        llama_batch_ext_set_pos(context.batch.get(), index, &pos);
        if (i >= span.n_tokens - span.n_outputs) {
            llama_batch_ext_set_output_logits(context.batch.get(), index, true);
            context.outputs.push_back(index);
        }
    }
    if (context.outputs.size() > context.max_outputs) {
        throw lb::failure(LB_INVALID, "the batch asks for too many rows of logits");
    }
    return index;
}

// NaN anywhere in a token's state reaches all of its logits, either as NaN or, after quantization, as 0.
bool is_usable(const float * row, int32_t n) {
    return row[0] < INFINITY && std::any_of(row, row + n, [](float logit) { return logit != 0; });
}

void check_finite(lb_context & context, const std::vector<int32_t> & rows, const std::vector<lb::new_cells> & written) {
    for (const int32_t index : rows) {
        const float * row = llama_get_logits_ith(context.raw.get(), index);
        if (!row) {
            throw lb::failure(LB_FAILED, "the model gave no logits");
        } else if (!is_usable(row, context.n_vocab)) {
            context.fail_not_finite();
        }
    }
    for (const lb::new_cells & cells : written) {
        if (!cells.are_finite()) {
            context.fail_not_finite();
        }
    }
}

} // namespace

void lb_context::attach() {
    if (pools.empty() || pools.back() != threadpool->pool()) {
        pools.push_back(threadpool->pool());
        llama_attach_threadpool(raw.get(), pools.back().get(), pools.back().get());
        llama_set_n_threads(raw.get(), threadpool->size(), threadpool->size());
    }
}

void lb_context::process(bool wait) {
    const lb::cpu_gate gate(threadpool->size(), cpus, stop);
    if (cpus) { // otherwise a GPU does the work
        threadpool->begin();
    }
    attach();
    // Only the CPU backend stops within a graph.
    compute([&] { return stop_requested(stop) ? 2 : llama_process(raw.get(), LLAMA_PROCESS_TYPE_DECODE, batch.get()); }, wait);
    pools.erase(pools.begin(), pools.end() - 1);
    if (cpus) {
        threadpool->end();
    }
}

void lb_context::compute(const std::function<int32_t()> & work, bool wait) {
    if (!device_error.empty()) {
        throw lb::failure(LB_DEVICE, device_error);
    } else if (llama_model_n_devices(llama_get_model(raw.get())) == 0) {
        return check(work());
    }
    int32_t code = compute_failed;
    try {
        const int32_t returned = work();
        if (wait) {
            llama_synchronize(raw.get());
        }
        code = returned;
    } catch (const std::system_error & error) { // how Vulkan reports a failure
        lb::logged_errors() += error.what();
    }
    // Metal only logs a failure, during synchronization, and leaves the previous step's outputs in place. If a step
    // returned 0, any other error in its log is one that llama.cpp has recovered from.
    if (code == compute_failed || lb::logged_errors().find("error: command buffer") != std::string::npos) {
        device_error = "\n" + lb::logged_errors();
        throw lb::failure(LB_DEVICE, "");
    }
    check(code);
}

void lb_context::fail_not_finite() {
    lb::zero_non_finite(raw.get());
    throw lb::failure(LB_NOT_FINITE, "");
}

void lb_context::check(int32_t code) {
    if (code != 0) {
        throw lb::failure(code == 1 ? LB_FULL : code == 2 ? LB_ABORTED : LB_FAILED, "llama_process returned " + std::to_string(code));
    }
}

lb_context * lb_context_new(llama_model * model, llama_context_params params, int32_t * stop, int32_t cpus,
                            const lb_context * partner) {
    const lb::assertions_throw scope;
    return lb::guard_new([&]() -> lb_context * {
        params.abort_callback      = stop_requested;
        params.abort_callback_data = stop;
        lb::send_whole_graphs(model);
        auto context = std::make_unique<lb_context>();
        context->raw.reset(llama_init_from_model(model, params));
        if (!context->raw) {
            return nullptr;
        }
        ggml_cgraph * graph        = lb::check_graph(context->raw.get(), params);
        context->attends_on_cpu    = copies_keys_to_cpu(graph);
        context->reads_whole_cache = reads_whole_cache(graph);
        context->threadpool = partner ? partner->threadpool : std::make_shared<lb::adaptive_threadpool>(params.n_threads, cpus != 0);
        context->attach();
        context->batch.reset(llama_batch_ext_init(context->raw.get()), llama_batch_ext_free);
        context->stop        = stop;
        context->cpus        = cpus;
        context->max_outputs = params.n_outputs_max ? params.n_outputs_max : params.n_batch;
        context->n_vocab     = llama_vocab_n_tokens(llama_model_get_vocab(model));
        if (llama_model_n_devices(model) == 0) { // a GPU's driver pins those rows
            release_logits(*context);
        }
        return context.release();
    }, LB_INVALID);
}

void lb_context_free(lb_context * context) { delete context; }

llama_context * lb_context_raw(lb_context * context) { return context->raw.get(); }

bool lb_attends_on_cpu(const lb_context * context) { return context->attends_on_cpu; }

bool lb_reads_whole_cache(const lb_context * context) { return context->reads_whole_cache; }

int32_t lb_queue(lb_context * context, lb_span span, const llama_token * tokens) {
    return lb::guard([&] {
        context->outputs.clear();
        llama_batch_ext_clear(context->batch.get());
        fill(*context, span, tokens);
        context->process(/* wait */ false);
    });
}

int32_t lb_step(lb_context * context, const lb_span * spans, int32_t n_spans, const llama_token * tokens,
                lb_sample_request * requests, int32_t n_requests, float * logits) {
    const int32_t status = lb::guard([&] {
        context->outputs.clear();
        llama_batch_ext_clear(context->batch.get());
        std::vector<int32_t> without_output; // the last token of each span that has no output
        for (int32_t i = 0; i < n_spans; tokens += spans[i++].n_tokens) {
            const int32_t last = fill(*context, spans[i], tokens);
            if (!spans[i].n_outputs && last >= 0) {
                without_output.push_back(last);
            }
        }
        // Those tokens also get a row of logits. Otherwise NaN in an early chunk of a prompt would first show in another
        // request's step.
        std::vector<int32_t> rows = context->outputs;
        for (size_t i = 0; i < without_output.size() && rows.size() < context->max_outputs; i++) {
            llama_batch_ext_set_output_logits(context->batch.get(), without_output[i], true);
            rows.push_back(without_output[i]);
        }
        std::vector<lb::new_cells> written;
        for (int32_t i = 0; context->has_large_adapter_scale && i < n_spans; i++) {
            written.emplace_back(context->raw.get(), spans[i].seq);
        }
        context->process();
        check_finite(*context, rows, written);
        for (size_t i = 0; logits && i < context->outputs.size(); i++) {
            std::copy_n(lb_logits(context, int32_t(i)), context->n_vocab, logits + i * context->n_vocab);
        }
    });
    if (status != LB_OK) {
        context->outputs.clear();
        return status;
    }
    for (lb_sample_request * request = requests; request != requests + n_requests; request++) {
        lb_sample_from(request, lb_logits(context, request->output), context->n_vocab);
    }
    return LB_OK;
}

const float * lb_logits(lb_context * context, int32_t output) {
    const bool held = output >= 0 && size_t(output) < context->outputs.size();
    return held ? llama_get_logits_ith(context->raw.get(), context->outputs[output]) : nullptr;
}

int32_t lb_finish_copies(lb_context * context) {
    return lb::guard([&] {
        const auto update = llama_get_memory(context->raw.get())->init_update(context->raw.get(), false);
        if (update->get_status() == LLAMA_MEMORY_STATUS_SUCCESS && !update->apply()) {
            throw lb::failure(LB_FAILED, "a sequence could not be copied");
        }
    });
}

int32_t lb_set_adapters(lb_context * context, llama_adapter_lora ** adapters, float * scales, size_t n) {
    return lb::guard([&] {
        if (llama_set_adapters_lora(context->raw.get(), adapters, n, scales) != 0) {
            throw lb::failure(LB_FAILED, "the adapters could not be applied");
        }
        context->has_large_adapter_scale = std::any_of(scales, scales + n, [](float scale) { return std::abs(scale) > max_trusted_scale; });
    });
}
