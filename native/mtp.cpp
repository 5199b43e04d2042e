// MTP (multi-token prediction). Upstream's speculative decoding runs a model's MTP layers in a context of their own.
#include <algorithm>

#include "context.h"
#include "speculative.h"
#include "cpu_gate.h"

struct lb_mtp {
    lb_context *           own;
    common_speculative_ptr driver;
    common_batch           batch;

    lb::cpu_gate gate() const {
        own->attach();
        return {own->threadpool->size(), own->cpus, own->stop};
    }
};

lb_mtp * lb_mtp_new(lb_context * target, lb_context * own, int32_t length) {
    return lb::guard_new([&]() -> lb_mtp * {
        common_params_speculative params;
        params.types                  = {COMMON_SPECULATIVE_TYPE_DRAFT_MTP};
        params.draft.ctx_tgt          = target->raw.get();
        params.draft.ctx_dft          = own->raw.get();
        params.draft.n_max            = length;
        params.draft.backend_sampling = false;
        common_speculative_ptr driver(common_speculative_init(params, llama_n_seq_max(target->raw.get())));
        return driver ? new lb_mtp{own, std::move(driver), common_batch(target->raw.get())} : nullptr;
    });
}

void lb_mtp_free(lb_mtp * mtp) { delete mtp; }

int32_t lb_mtp_follow(lb_mtp * mtp, const lb_span * spans, int32_t n_spans, const llama_token * tokens) {
    return lb::guard([&] {
        mtp->batch.clear();
        for (const lb_span * span = spans; span != spans + n_spans; span++) {
            for (int32_t i = 0; i < span->n_tokens; i++) {
                mtp->batch.add(*tokens++, span->pos + i, span->seq, i >= span->n_tokens - span->n_outputs);
            }
        }
        const lb::cpu_gate gate = mtp->gate();
        if (!common_speculative_process(mtp->driver.get(), mtp->batch)) {
            throw lb::failure(LB_FAILED, "");
        }
    });
}

int32_t lb_mtp_draft(lb_mtp * mtp, llama_seq_id seq, llama_pos pos, llama_token last, llama_token * out,
                       int32_t capacity) {
    llama_tokens draft, prompt; // the MTP layers read their own KV cache, and not the prompt
    auto &       request = common_speculative_get_draft_params(mtp->driver.get(), seq);
    lb::guard([&] {
        request.drafting = true;
        request.pos0     = pos;
        request.id_last  = last;
        request.prompt   = &prompt;
        request.result   = &draft;
        const lb::cpu_gate gate = mtp->gate();
        common_speculative_draft(mtp->driver.get());
    });
    request = {};
    const bool    drafted = lb_error_status() == LB_OK;
    const int32_t n       = drafted ? std::min(capacity, int32_t(draft.size())) : 0;
    std::copy_n(draft.begin(), n, out);
    return n;
}

int32_t lb_mtp_accept(lb_mtp * mtp, llama_seq_id seq, int32_t n) {
    return lb::guard([&] { common_speculative_accept(mtp->driver.get(), seq, uint16_t(n)); });
}
