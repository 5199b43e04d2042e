// FLASH_ATTN_EXT, reading each key and value once for all the queries that share it.
//
// The queries of a run, for one KV head, are the rows of one matmul over only the cells that they can see. So the sequences
// in a batch do not pay for each other's cells. attention_cells.h defines runs, tiles and partitions.
#include <tuple>

#include "attention_item.h"

namespace lb::kernels {
namespace {

constexpr int max_bytes = 2048; // of one cell's keys in a work item, so that two tiles fit in the L2 cache

constexpr size_t max_kept = 8 << 20; // bytes of partition results that may wait to be merged, when threads share a query
constexpr int    continues = -2;     // the entry in `prefixes` of a token that continues the previous run

class attention_op {
  public:
    attention_op(const ggml_tensor * op, int threads, arena & memory) :
        in(op),
        n_tokens(int(in.q->ne[1] * in.q->ne[3])),
        max_partitions(int(in.n_columns / (partition_tiles * tile_cells)) + 2),
        n_kept(size_t(n_tokens) * in.q->ne[2] * max_partitions),
        can_share(threads > 1 && n_kept * in.value_size * sizeof(float) <= max_kept),
        prefixes(memory.take<int>(n_tokens)),
        runs(memory.take<token_run>(size_t(threads) * n_tokens)),
        run_groups(memory.take<run_group>(size_t(threads) * n_tokens)),
        kept_softmaxes(memory.take<online_softmax>(can_share ? n_kept : 0)),
        kept_values{memory.take<float>(can_share ? n_kept * in.value_size : 0), size_t(in.value_size)},
        scratch_bytes(scratch_size()),
        scratch(memory.take<char>(threads * scratch_bytes)) {}

    void run(const ggml_compute_params & thread) const {
        for (int i = thread.ith; i < n_tokens; i += thread.nth) {
            const int token = int(i % in.q->ne[1]), slice = int(i / in.q->ne[1]);
            prefixes[i] = continues_run(token, slice) ? continues : prefix_of(token, slice);
        }
        if (can_share) {
            std::fill(kept_softmaxes + n_kept * thread.ith / thread.nth, kept_softmaxes + n_kept * (thread.ith + 1) / thread.nth, online_softmax());
        }
        start_items(thread);
        // Each thread computes the run groups for itself, which saves a barrier.
        run_group * const my_groups = run_groups + size_t(thread.ith) * n_tokens;
        const int         n_groups  = find_groups(runs + size_t(thread.ith) * n_tokens, my_groups);
        const int         largest   = std::max_element(my_groups, my_groups + n_groups, [](auto a, auto b) { return a.n_tokens < b.n_tokens; })->n_tokens;
        const int         fitting   = std::clamp(max_bytes / int(ggml_row_size(in.k->type, in.key_size)), 1, in.max_rows / (largest * in.gqa_ratio));
        const attention_split split(n_groups, in.kv_heads, fitting, can_share ? divide_up(in.n_columns, partition_tiles * tile_cells) : 1, thread.nth);

        arena                memory(scratch + thread.ith * scratch_bytes);
        attention_worker     worker(in, memory);
        const attention_sums merged(in, memory);
        for (int64_t i = thread.ith; i < int64_t(n_groups) * split.blocks * split.shares; i = next_item(thread)) {
            const int block = int(i / split.shares % split.blocks), first = in.kv_heads * block / split.blocks;
            // The last tokens of a prompt see the most cells, so they go first.
            const run_group &    members = my_groups[n_groups - 1 - i / split.shares / split.blocks];
            const attention_item work{members, first, in.kv_heads * (block + 1) / split.blocks - first, int(i % split.shares), split.shares};
            split.shares == 1 ? attend_whole(worker, work, merged) : attend_share(worker, work);
        }
        if (split.shares > 1) {
            ggml_barrier(thread.threadpool);
            merge_shares(thread, merged.values[0]);
        }
    }

  private:
    const attention_operands in;
    const int                n_tokens; // of all slices
    const int                max_partitions;
    const size_t             n_kept;
    const bool               can_share;
    int * const              prefixes;
    token_run * const        runs;
    run_group * const        run_groups;
    online_softmax * const   kept_softmaxes; // indexed by query, and then by partition
    const matrix             kept_values;
    const size_t             scratch_bytes;
    char * const             scratch;

    size_t scratch_size() const {
        arena memory;
        attention_worker{in, memory};
        attention_sums{in, memory};
        return memory.size();
    }

    // The next token of a sequence sees one new cell. With a sliding window, it also loses one cell, at an earlier
    // position.
    bool continues_run(int token, int slice) const {
        if (token == 0 || !in.mask) {
            return token > 0;
        }
        const uint16_t *last = in.mask_row(token - 1, slice), *own = in.mask_row(token, slice);
        uint32_t        gained = 0, lost = 0, gained_at = 0, lost_at = 0;
        for (uint32_t i = 0; i < uint32_t(in.n_columns); i++) {
            const uint32_t is_gained = (last[i] == masked) & (own[i] != masked), is_lost = (last[i] != masked) & (own[i] == masked);
            gained += is_gained, gained_at += -is_gained & i;
            lost += is_lost, lost_at += -is_lost & i;
        }
        if (gained == 1 && lost == 1 && in.positions) {
            return position_at(gained_at, slice) > position_at(lost_at, slice);
        }
        return gained <= 1 && lost <= 1;
    }

    int32_t position_at(int64_t column, int slice) const {
        const int32_t cell = in.cell_of(column, slice);
        return cell < 0 ? -1 : in.positions[cell];
    }

    // Identifies a shared prefix by the last cell of its first tile. Sequences that share that cell share all the earlier
    // ones.
    int prefix_of(int token, int slice) const {
        if (in.positions && in.mask && in.k->ne[3] == 1 && n_tokens > 1) {
            const uint16_t * row = in.mask_row(token, slice);
            for (int64_t column = 0; column < in.n_columns; column++) {
                if (row[column] != masked && position_at(column, slice) == tile_cells - 1) {
                    return in.cell_of(column, slice);
                }
            }
        }
        return -1;
    }

    int find_groups(token_run * found, run_group * formed) const {
        const int max_tokens = in.max_rows / in.gqa_ratio;
        int       n_runs = 0, n_groups = 0;
        for (int i = 0; i < n_tokens; i++) {
            if (prefixes[i] == continues && found[n_runs - 1].count < max_tokens) {
                found[n_runs - 1].count++;
            } else {
                found[n_runs++] = {int(i / in.q->ne[1]), int(i % in.q->ne[1]), 1, std::max(prefixes[i], -1)};
            }
        }
        std::sort(found, found + n_runs, [](auto a, auto b) { return std::tie(a.prefix, a.slice, a.first) < std::tie(b.prefix, b.slice, b.first); });
        for (const token_run * run = found; run != found + n_runs; run++) {
            run_group * const last = formed + std::max(n_groups - 1, 0);
            if (n_groups > 0 && run->prefix >= 0 && run->prefix == last->runs->prefix && last->n_tokens + run->count <= max_tokens &&
                last->n_runs < attention_worker::max_runs_for(in)) {
                last->n_runs++, last->n_tokens += run->count;
            } else {
                formed[n_groups++] = {run, 1, run->count};
            }
        }
        return n_groups;
    }

    void attend_whole(attention_worker & worker, const attention_item & work, const attention_sums & merged) const {
        const int n_rows = work.n_heads * work.members.n_tokens * in.gqa_ratio;
        std::fill_n(merged.values[0], n_rows * in.value_size, 0.0f);
        std::fill_n(merged.softmaxes, n_rows, online_softmax());
        worker.attend(work, [&](int, const attention_sums & partition) {
            for (int row = 0; row < n_rows; row++) {
                merged.softmaxes[row].merge(merged.values[row], partition.softmaxes[row], partition.values[row], in.value_size);
            }
        });
        attention_worker::for_each_query(in, work, [&](int row, int slice, int token, int head) { finish(merged.softmaxes[row], merged.values[row], slice, token, head); });
    }

    void attend_share(attention_worker & worker, const attention_item & work) const {
        worker.attend(work, [&](int index, const attention_sums & partition) {
            attention_worker::for_each_query(in, work, [&](int row, int slice, int token, int head) {
                const size_t at    = ((slice * in.q->ne[1] + token) * in.q->ne[2] + head) * max_partitions + index;
                kept_softmaxes[at] = partition.softmaxes[row];
                std::copy_n(partition.values[row], in.value_size, kept_values[at]);
            });
        });
    }

    void merge_shares(const ggml_compute_params & thread, float * values) const {
        const int64_t heads = in.q->ne[2], queries = n_tokens * heads;
        for (int64_t query = queries * thread.ith / thread.nth; query < queries * (thread.ith + 1) / thread.nth; query++) {
            online_softmax merged;
            std::fill_n(values, in.value_size, 0.0f);
            for (int64_t at = query * max_partitions; at < (query + 1) * max_partitions; at++) {
                merged.merge(values, kept_softmaxes[at], kept_values[at], in.value_size);
            }
            finish(merged, values, int(query / heads / in.q->ne[1]), int(query / heads % in.q->ne[1]), int(query % heads));
        }
    }

    __attribute__((noinline)) void finish(online_softmax merged, float * values, int slice, int token, int head) const {
        if (in.sinks) { // an attention sink takes part in the softmax, but has no value
            const float sink = row_of<float>(in.sinks, 0)[head];
            merged.raise(sink, values, in.value_size);
            merged.total += expf(sink - merged.highest);
        }
        const float share = merged.total == 0 ? 0 : 1 / merged.total;
        std::transform(values, values + in.value_size, row_of<float>(in.op, head, token, slice), [share](float x) { return x * share; });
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
        // The parameters are the scale, the soft cap, the precision and a hint. Parameter 1 is ALiBi's bias, and must be 0.
        if (op->op != GGML_OP_FLASH_ATTN_EXT || !has_only(op, 6, {0, 2, 3, 4}) || ggml_is_empty(op)) {
            return false;
        }
        const ggml_tensor *q = op->src[0], *k = op->src[1], *v = op->src[2], *mask = op->src[3], *lists = op->src[5];
        return op->type == GGML_TYPE_F32 && op->nb[0] == sizeof(float) && is_absent_or(q, GGML_TYPE_F32) &&
               is_cache(k, q) && is_cache(v, q) && k->ne[1] == v->ne[1] && k->ne[2] == v->ne[2] && ggml_get_op_params_f32(op, 2) >= 0 &&
               is_absent_or(mask, GGML_TYPE_F16) && is_absent_or(op->src[4], GGML_TYPE_F32) && is_absent_or(lists, GGML_TYPE_I32) &&
               (!lists || lists->ne[1] == q->ne[3]) &&
               (!mask || (mask->ne[0] >= attention_operands(op).n_columns && mask->ne[1] >= q->ne[1] && mask->ne[2] == 1));
    }

    bool work_size(int threads, const ggml_tensor * op, size_t & size) override {
        arena memory;
        attention_op(op, threads, memory);
        size = memory.size();
        return true;
    }

    bool compute_forward(ggml_compute_params * thread, ggml_tensor * op) override {
        arena memory(thread->wdata);
        attention_op(op, thread->nth, memory).run(*thread);
        return true;
    }
};

} // namespace

kernel & attention() { return singleton<attention_kernel>(); }

} // namespace lb::kernels
