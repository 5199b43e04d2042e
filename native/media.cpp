// Images and audio, through mtmd.
#include <algorithm>
#include <mutex>

#include "assertions.h"
#include "context.h"
#include "finite.h"
#include "mtmd-helper.h"
#include "cpu_gate.h"

namespace {

constexpr float min_seconds = 0.1f; // some audio encoders assert on less than a few frames

void check_media(mtmd_context * projector, const unsigned char * data, size_t size, bool audio, uint64_t max_pixels,
                 float max_seconds) {
    const auto refuse = [](const std::string & why) { throw lb::failure(LB_INVALID, why); };
    if (!(audio ? mtmd_support_audio(projector) : mtmd_support_vision(projector))) {
        refuse(audio ? "this model's projector takes no audio" : "this model's projector takes no images");
    }
    mtmd_helper_media_meta meta;
    const auto wanted = audio ? MTMD_HELPER_MEDIA_TYPE_AUDIO : MTMD_HELPER_MEDIA_TYPE_IMAGE;
    if (mtmd_helper_get_media_meta(data, size, mtmd_helper_init_opt_default(), &meta) != 0 || meta.type != wanted) {
        refuse(audio ? "it is not WAV, MP3 or FLAC. Convert it to one of these formats" : "it is not PNG, JPEG, BMP or GIF. Convert it to one of these formats");
    } else if (!audio && (!meta.width || !meta.height || uint64_t(meta.width) * meta.height > max_pixels)) {
        refuse("it has " + std::to_string(meta.width) + " by " + std::to_string(meta.height) + " pixels, and the limit is " +
               std::to_string(max_pixels) + ". Scale it down");
    } else if (audio && !(meta.duration >= min_seconds && meta.duration <= max_seconds)) {
        refuse("it must last from 0.1 to " + std::to_string(int(max_seconds)) + " seconds");
    }
}

} // namespace

lb_projector_needs lb_projector_measure(const char * path, mtmd_context_params params) {
    static std::mutex mutex; // upstream swaps mtmd's logger out and back
    const std::lock_guard      lock(mutex);
    const lb::assertions_throw scope;
    lb_projector_needs         needs = {};
    lb::guard([&] {
        params.warmup    = true; // the warm-up is what sizes the compute buffers
        const auto usage = mtmd_get_memory_usage(path, params);
        for (const auto & [device, size] : usage.backend_mem_usage) {
            needs.gpu_bytes += device && ggml_backend_dev_type(device) != GGML_BACKEND_DEVICE_TYPE_CPU ? size : 0;
        }
        needs.image_tokens   = usage.backend_mem_usage.empty() ? 0 : usage.image_max_tokens;
        needs.tokens_at_once = usage.use_non_causal ? std::max(usage.image_max_tokens, 0) : 0;
    });
    return needs;
}

mtmd_context * lb_projector_new(const char * path, const llama_model * model, mtmd_context_params params) {
    const lb::assertions_throw scope;
    return lb::guard_new([&] { return mtmd_init_from_file(path, model, params); });
}

mtmd_input_chunks * lb_media_chunks(mtmd_context * projector, const unsigned char * data, size_t size, bool audio,
                                    uint64_t max_pixels, float max_seconds) {
    return lb::guard_new([&]() -> mtmd_input_chunks * {
        check_media(projector, data, size, audio, max_pixels, max_seconds);
        const mtmd::bitmap_ptr bitmap(
            mtmd_helper_bitmap_init_from_buf(projector, data, size, false, mtmd_helper_init_opt_default()).bitmap);
        mtmd::input_chunks_ptr  chunks(mtmd_input_chunks_init());
        const mtmd_input_part   part  = {nullptr, bitmap.get()};
        const mtmd_input_part * parts = &part;
        return bitmap && mtmd_tokenize_from_parts(projector, chunks.get(), &parts, 1, false) == 0 ? chunks.release() : nullptr;
    }, LB_INVALID);
}

mtmd_batch * lb_media_encode(lb_context * context, mtmd_context * projector, const mtmd_input_chunk ** chunks, size_t * n) {
    return lb::guard_new([&] {
        llama_context * raw = context->raw.get();
        if (mtmd_decode_use_non_causal(projector, chunks[0]) && mtmd_input_chunk_get_n_tokens(chunks[0]) > llama_n_ubatch(raw)) {
            throw lb::failure(LB_FAILED, "this model needs a whole image in one micro-batch, and this image has over " +
                                             std::to_string(llama_n_ubatch(raw)) + " tokens. Raise n_ubatch");
        }
        const lb::cpu_gate gate(llama_n_threads(raw), context->cpus, context->stop);
        // A batch has its own output, so engines can share the projector.
        mtmd::batch_ptr batch(mtmd_batch_init(projector));
        lb_context::check(*context->stop ? 2 : 0);
        size_t added = 0;
        while (added < *n && mtmd_batch_add_chunk(batch.get(), chunks[added]) == 0) {
            added++; // a batch only takes chunks of the same size
        }
        *n = added;
        context->compute([&] {
            if (mtmd_batch_encode(batch.get()) != 0) {
                throw lb::failure(LB_FAILED, "the projector failed");
            }
            return 0;
        });
        return batch.release();
    });
}

int32_t lb_media_step(lb_context * context, mtmd_context * projector, mtmd_batch * batch, const mtmd_input_chunk * chunk,
                      llama_seq_id seq, llama_pos pos) {
    return lb::guard([&] {
        llama_context *    raw = context->raw.get();
        const lb::cpu_gate gate(llama_n_threads(raw), context->cpus, context->stop);
        context->outputs.clear();
        const lb::new_cells written(raw, seq);
        context->compute([&] {
            return mtmd_helper_decode_image_chunk(projector, raw, chunk, mtmd_batch_get_output_embd(batch, chunk),
                                                  pos, seq, int32_t(llama_n_batch(raw)), &pos, nullptr, nullptr);
        });
        if (!written.are_finite()) { // a chunk has no logits that would show it
            context->fail_not_finite();
        }
    });
}
