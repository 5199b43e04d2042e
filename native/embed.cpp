// Pooled outputs, or each token's state, for a batch of sequences.
#include <algorithm>

#include "context.h"
#include "llama-ext.h"

namespace {

int32_t add_with_segment(lb_context & context, llama_seq_id seq, llama_token token, const float * segment) {
    const llama_model * model = llama_get_model(context.raw.get());
    std::vector<float>  row(llama_model_n_embd(model));
    if (!llama_model_get_tok_embd_rows(model, &token, 1, row.data())) {
        return -1;
    }
    std::transform(row.begin(), row.end(), segment, row.begin(), std::plus<>());
    return llama_batch_ext_add_embd(context.batch.get(), seq, {row.data(), 1, row.size()});
}

} // namespace

int32_t lb_embed(lb_context * context, const lb_span * spans, int32_t n_spans, const llama_token * tokens,
                 const float * segment, float * out, int32_t width) {
    return lb::guard([&] {
        llama_batch_ext * batch = context->batch.get();
        llama_batch_ext_clear(batch);
        if (spans->pos == 0) {
            llama_memory_clear(llama_get_memory(context->raw.get()), false);
        }
        int32_t n_tokens = 0;
        for (const lb_span * span = spans; span != spans + n_spans; span++) {
            const llama_pos end = span->pos + span->n_tokens;
            for (llama_pos pos = span->pos; pos < end; pos++, tokens++, n_tokens++) {
                const bool    second = segment && pos >= end - span->n_outputs;
                const int32_t index  = second ? add_with_segment(*context, span->seq, *tokens, segment)
                                              : llama_batch_ext_add_token(batch, span->seq, *tokens);
                if (index < 0) {
                    throw lb::failure(LB_INVALID, "the batch is too large, or contains an unknown token or sequence");
                }
                llama_batch_ext_set_pos(batch, index, &pos);
                llama_batch_ext_set_output_embd(batch, index, true);
            }
        }
        context->process();
        llama_context * raw       = context->raw.get();
        const bool      is_pooled = llama_pooling_type(raw) != LLAMA_POOLING_TYPE_NONE;
        for (int32_t i = 0; i < (is_pooled ? n_spans : n_tokens); i++) {
            const float * row = is_pooled ? llama_get_embeddings_seq(raw, spans[i].seq) : llama_get_embeddings_ith(raw, i);
            if (!row) {
                throw lb::failure(LB_FAILED, "the model gave no embedding");
            }
            std::copy_n(row, width, out + size_t(i) * width);
        }
    });
}
