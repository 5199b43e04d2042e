// FLASH_ATTN_EXT, reading each key and value once for all the queries that share it.
//
// A run is neighbouring tokens that see mostly the same cells. Its queries for one KV head are the rows of
// one product, over those cells alone. So the sequences of a mixed step do not pay for each other's cells.
#include "attention_item.h"

namespace lb::kernels {
namespace {

constexpr int max_bytes = 2048; // of a cell's keys in one item, for two windows to fit the second cache

class schedule {
  public:
    schedule(const ggml_tensor * op, int threads, arena & memory) :
        in(op),
        n_tokens(int(in.q->ne[1] * in.q->ne[3])),
        follows(memory.take<bool>(n_tokens)),
        runs(memory.take<run_of_tokens>(size_t(threads) * n_tokens)),
        scratch_bytes(size_of<attender>()),
        results_bytes(size_of<results>()),
        scratch(memory.take<char>(threads * scratch_bytes)),
        slots(memory.take<char>(attention_split::parts_for_thread * threads * results_bytes)) {}

    void run(const ggml_compute_params & thread) const {
        for (int i = thread.ith; i < n_tokens; i += thread.nth) {
            follows[i] = is_like_the_last(int(i % in.q->ne[1]), int(i / in.q->ne[1]));
        }
        start_items(thread);
        run_of_tokens * my_runs = runs + size_t(thread.ith) * n_tokens;
        const int       n_runs  = find_runs(my_runs);
        const int       longest = std::max_element(my_runs, my_runs + n_runs, [](auto a, auto b) { return a.count < b.count; })->count;
        const int       fitting = std::clamp(max_bytes / int(ggml_row_size(in.k->type, in.key_size)), 1, in.max_rows / (longest * in.group));
        const attention_split split(n_runs, in.kv_heads, fitting, in.n_columns, thread.nth);
        const int  blocks = split.blocks, parts = split.parts, n_items = n_runs * blocks;
        const auto item_at = [&](int64_t i, int part) {
            const int block = int(i % blocks), first = in.kv_heads * block / blocks;
            // The last tokens of a prompt see the most cells, so they go first.
            return item{my_runs[n_runs - 1 - i / blocks], first, in.kv_heads * (block + 1) / blocks - first, part, parts};
        };

        arena          memory(scratch + thread.ith * scratch_bytes);
        const attender worker(in, memory);
        if (parts == 1) {
            for (int64_t i = thread.ith; i < n_items; i = next_item(thread)) {
                worker.attend(item_at(i, 0), slot(thread.ith));
                finish(item_at(i, 0), thread.ith);
            }
            return;
        }
        for (int64_t i = thread.ith; i < n_items * parts; i = next_item(thread)) {
            worker.attend(item_at(i / parts, int(i % parts)), slot(int(i)));
        }
        ggml_barrier(thread.threadpool);
        for (int i = thread.ith; i < n_items; i += thread.nth) {
            finish(item_at(i, 0), i * parts);
        }
    }

  private:
    const operands        in;
    const int             n_tokens; // of all slices
    bool * const          follows;
    run_of_tokens * const runs; // a copy for each thread, which saves a barrier
    const size_t          scratch_bytes, results_bytes;
    char * const          scratch;
    char * const          slots;

    template <class T> size_t size_of() const {
        arena memory;
        T(in, memory);
        return memory.size();
    }

    results slot(int index) const {
        arena memory(slots + index * results_bytes);
        return results(in, memory);
    }

    // Whether the token and the one before it share at least half of the cells that either sees.
    bool is_like_the_last(int token, int slice) const {
        if (token == 0 || !in.mask) {
            return token > 0;
        }
        const uint16_t *last = in.mask_row(token - 1, slice), *own = in.mask_row(token, slice);
        int32_t         either = 0, both = 0;
        for (int64_t i = 0; i < in.n_columns; i++) {
            either += (last[i] != masked) | (own[i] != masked);
            both += (last[i] != masked) & (own[i] != masked);
        }
        return 2 * both >= either;
    }

    int find_runs(run_of_tokens * found) const {
        int count = 0;
        for (int i = 0; i < n_tokens; i++) {
            if (follows[i] && (found[count - 1].count + 1) * in.group <= in.max_rows) {
                found[count - 1].count++;
            } else {
                found[count++] = {int(i / in.q->ne[1]), int(i % in.q->ne[1]), 1};
            }
        }
        return count;
    }

    // Merges an item's parts, which lie in the slots from `first_slot` on, and writes its output.
    void finish(const item & work, int first_slot) const {
        const results all = slot(first_slot);
        attender::for_each_query(in, work, [&](int row, int token, int head) {
            softmax & merged = all.softmaxes[row];
            float *   values = all.values[row];
            for (int part = 1; part < work.parts; part++) {
                const results   other = slot(first_slot + part);
                const softmax & its   = other.softmaxes[row];
                if (its.total != 0) {
                    merged.raise(its.highest, values, in.value_size);
                    const float factor = expf(its.highest - merged.highest);
                    ggml_vec_mad_f32(in.value_size, values, other.values[row], factor);
                    merged.total += its.total * factor;
                }
            }
            if (in.sinks) { // a score that takes weight and has no value
                const float sink = row_of<float>(in.sinks, 0)[head];
                merged.raise(sink, values, in.value_size);
                merged.total += expf(sink - merged.highest);
            }
            const float share = merged.total == 0 ? 0 : 1 / merged.total;
            std::transform(values, values + in.value_size, row_of<float>(in.op, head, token, work.tokens.slice), [share](float x) { return x * share; });
        });
    }
};

bool is_cache(const ggml_tensor * cache, const ggml_tensor * q) {
    const bool known = cache->type == GGML_TYPE_F16 || cache->type == GGML_TYPE_Q8_0 || cache->type == GGML_TYPE_Q4_0;
    return known && !ggml_is_empty(cache) && cache->nb[0] == ggml_type_size(cache->type) && cache->ne[0] % lanes == 0 &&
           q->ne[2] % cache->ne[2] == 0 && q->ne[3] % cache->ne[3] == 0;
}

bool is_absent_or(const ggml_tensor * tensor, ggml_type type) {
    return !tensor || (tensor->type == type && tensor->nb[0] == ggml_type_size(type));
}

struct attention_kernel : kernel {
    bool accepts(const ggml_tensor * op) const override {
        // The parameters are the scale, the soft cap, a wish for F32 and a hint. ALiBi's, number 1, must be 0.
        if (op->op != GGML_OP_FLASH_ATTN_EXT || !has_only(op, 6, {0, 2, 3, 4}) || ggml_is_empty(op)) {
            return false;
        }
        const ggml_tensor *q = op->src[0], *k = op->src[1], *v = op->src[2], *mask = op->src[3], *lists = op->src[5];
        return op->type == GGML_TYPE_F32 && op->nb[0] == sizeof(float) && is_absent_or(q, GGML_TYPE_F32) &&
               is_cache(k, q) && is_cache(v, q) && k->ne[1] == v->ne[1] && k->ne[2] == v->ne[2] && ggml_get_op_params_f32(op, 2) >= 0 &&
               is_absent_or(mask, GGML_TYPE_F16) && is_absent_or(op->src[4], GGML_TYPE_F32) && is_absent_or(lists, GGML_TYPE_I32) &&
               (!lists || lists->ne[1] == q->ne[3]) &&
               (!mask || (mask->ne[0] >= operands(op).n_columns && mask->ne[1] >= q->ne[1] && mask->ne[2] == 1));
    }

    bool work_size(int threads, const ggml_tensor * op, size_t & size) override {
        arena memory;
        schedule(op, threads, memory);
        size = memory.size();
        return true;
    }

    bool compute_forward(ggml_compute_params * thread, ggml_tensor * op) override {
        arena memory(thread->wdata);
        schedule(op, thread->nth, memory).run(*thread);
        return true;
    }
};

} // namespace

kernel & attention() { return only<attention_kernel>(); }

} // namespace lb::kernels
