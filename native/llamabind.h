// llamabind's shim over llama.cpp. Private: these names may change in any release.
//
// No function here throws. One that fails returns a negative status or NULL, and lb_error()
// then gives the reason on the same thread.
#ifndef LLAMABIND_H
#define LLAMABIND_H

#include "gguf.h"
#include "llama.h"
#include "mtmd.h"

#if !defined(LLAMABIND_BUILD)
#    define LB_API
#elif defined(_WIN32)
#    define LB_API __declspec(dllexport)
#else
#    define LB_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

enum lb_status {
    LB_OK         = 0,
    LB_INVALID    = -1, // the input is invalid
    LB_FAILED     = -2, // the engine failed
    LB_FULL       = -3, // no room in the KV cache; nothing was added
    LB_ABORTED    = -4, // the caller's stop flag was set
    LB_NOT_FINITE = -5, // the step produced NaN or infinities, which were then cleared from the KV cache
    LB_DEVICE     = -6, // a GPU or its driver failed
};

// A list of byte strings, each preceded by its uint32 length. It is valid until this thread makes its next list.
typedef struct lb_fields {
    const char * data;
    size_t       size;
} lb_fields;

// guard.cpp

LB_API const char * lb_error(void);
LB_API int32_t      lb_error_status(void);

// log.cpp

// Routes all native logging to a queue.
LB_API void            lb_log_start(void);
// The address of the queue's length, which can be read without a call.
LB_API const int32_t * lb_log_length(void);
LB_API void            lb_log_level(int32_t lowest);
// Empties the queue. Each field is one byte for the log level, followed by one line.
LB_API lb_fields       lb_log_drain(void);

// model.cpp

// Calls a loaded module's `ggml_backend_init`, which starts its driver. It registers nothing.
LB_API ggml_backend_reg_t    lb_backend_start(ggml_backend_reg_t (*init)(void));
LB_API struct gguf_context * lb_gguf_open(const char * path);
// Two fields for each tensor: its name, and seven int64 (type, offset, size, four dimensions).
LB_API lb_fields             lb_gguf_tensors(const struct gguf_context * gguf);
// The load ends early once `*stop` is set. `params.progress_callback_user_data` is NULL, or a float
// that receives the fraction that has been loaded.
LB_API struct llama_model *  lb_model_load(const char ** paths, size_t n_paths,
                                           struct llama_model_params params, int32_t * stop);
LB_API struct llama_adapter_lora * lb_adapter_load(struct llama_model * model, const char * path);
// Before each tensor, it writes the fraction of tensors to `*done`, and fails if `*stop` is set.
LB_API int32_t lb_quantize(const char * source, const char * target,
                           const llama_model_quantize_params * params, int32_t * stop, float * done);

// fit.cpp, devices.cpp and layers.cpp

// Measures what a model and context would allocate. There are two fields for each device: its name, which is empty for RAM,
// and three int64 (weights, cache, compute).
LB_API int32_t lb_measure(const char ** paths, size_t n_paths, const struct llama_model_params * model,
                          const struct llama_context_params * context, lb_fields * places);

// Reduces what `model` offloads until it fits on the GPUs together with such a context, leaving `margins` bytes free on
// each. It points `model` at the last two arrays. All three arrays must have llama.cpp's maximum lengths.
LB_API int32_t lb_fit(const char ** paths, size_t n_paths, struct llama_model_params * model,
                      struct llama_context_params context, size_t * margins, float * tensor_split,
                      struct llama_model_tensor_buft_override * overrides);
// CUDA creates its context in this call, so it fails if the GPU is busy or full.
LB_API int32_t lb_device_memory(ggml_backend_dev_t device, size_t * free, size_t * total);
// Whether a device can write keys and values of this type into a cache, and attend to them there.
LB_API bool lb_device_can_cache(ggml_backend_dev_t device, enum ggml_type type);
// The name of the device that holds each layer, empty for RAM.
LB_API lb_fields lb_layer_devices(const struct llama_model * model);

// vocab.cpp

// Works like llama_tokenize. On failure it returns 0 and sets lb_error_status().
LB_API int32_t lb_tokenize(const struct llama_model * model, const char * text, int32_t size,
                           llama_token * tokens, int32_t capacity, bool add_special, bool parse_special);
// Works like llama_detokenize, and fails in the same way as lb_tokenize.
LB_API int32_t lb_detokenize(const struct llama_model * model, const llama_token * tokens, int32_t n,
                             char * text, int32_t capacity, bool special);
// lb_pieces returns the bytes and the attributes of every token, including control tokens. It adds this bit to the
// attributes of tokens that end a generation.
#define LB_ATTR_EOG 0x40000000
LB_API int32_t lb_pieces(const struct llama_model * model, lb_fields * pieces, int32_t * attributes);

// sampler.cpp

typedef struct lb_sampler lb_sampler;

// What a step of the sampler chain does to the candidates. This decides how much of the vocabulary sampling can skip.
enum lb_step_kind {
    LB_STEP_OTHER,
    LB_STEP_SCALE,   // keeps their order
    LB_STEP_TOP,     // keeps the best `reach`
    LB_STEP_RECENT,  // changes only the last `reach` accepted tokens
    LB_STEP_LISTED,  // changes only the `reach` tokens listed
    LB_STEP_GRAMMAR, // removes candidates, and judges each one independently
};

// Edits `logits`, a row over the whole vocabulary. It returns false to make sampling fail.
typedef bool (*lb_logits_callback)(const llama_token * history, size_t n_history, float * logits);

LB_API lb_sampler * lb_sampler_new(const struct llama_model * model);
LB_API void         lb_sampler_free(lb_sampler * sampler);
// Takes ownership of `step`.
LB_API int32_t lb_sampler_add(lb_sampler * sampler, struct llama_sampler * step, enum lb_step_kind kind,
                              int32_t reach, const llama_token * listed);
LB_API int32_t lb_sampler_add_callback(lb_sampler * sampler, lb_logits_callback callback);
// If trigger patterns or tokens are given, the grammar is lazy: it applies only after the first trigger.
LB_API int32_t lb_sampler_add_grammar(lb_sampler * sampler, const char * gbnf, const char * root,
                                      const char ** patterns, size_t n_patterns,
                                      const llama_token * tokens, size_t n_tokens);
// Accepts tokens that were chosen elsewhere. The two flags say whether the grammars and the other steps see them.
LB_API int32_t lb_sampler_accept(lb_sampler * sampler, const llama_token * tokens, size_t n,
                                 bool grammars, bool others);
// Sets a bit for each token that the grammars allow next. `mask` starts as zeros.
LB_API int32_t lb_sampler_allowed(lb_sampler * sampler, uint8_t * mask);
// Copies the state of `from` into a new sampler that has the same steps.
LB_API int32_t lb_sampler_copy(lb_sampler * to, const lb_sampler * from);
LB_API int32_t lb_sampler_reset(lb_sampler * sampler);
LB_API int32_t lb_sampler_reset_grammars(lb_sampler * sampler);
LB_API const char * lb_sampler_error(const lb_sampler * sampler);

typedef struct lb_logprob {
    llama_token token;
    float       logprob;
} lb_logprob;

// One use of a row of logits: choose a token, read log-probabilities, or both.
typedef struct lb_sample_request {
    int32_t          output;  // which of the step's outputs
    lb_sampler *     sampler; // NULL takes `token` as given, or the likeliest if that is negative
    const uint32_t * mask;    // a bit for each allowed token, or NULL
    bool             grammar; // whether the sampler's grammars apply
    int32_t          n_top;   // how many alternatives to report; negative skips log-probabilities
    lb_logprob *     top;
    llama_token      token;   // out
    float            logprob; // out
    int32_t          status;  // out; the reason is in lb_sampler_error()
} lb_sample_request;

LB_API void lb_sample_from(lb_sample_request * request, const float * logits, int32_t n_logits);

// context.cpp

typedef struct lb_context lb_context;

// Consecutive tokens of one sequence. The last `n_outputs` of them give logits.
typedef struct lb_span {
    llama_seq_id seq;
    llama_pos    pos;
    int32_t      n_tokens;
    int32_t      n_outputs;
} lb_span;

// While `*stop` is not zero, computation ends at the next graph node. Contexts take turns when together they have more
// threads than `cpus`, but a context with `cpus` of 0 never waits. If `partner` is not NULL, the new context shares its
// threads, and the two must never run at the same time.
LB_API lb_context * lb_context_new(struct llama_model * model, struct llama_context_params params,
                                   int32_t * stop, int32_t cpus, const lb_context * partner);
LB_API void                   lb_context_free(lb_context * context);
LB_API struct llama_context * lb_context_raw(lb_context * context);
// Whether attention falls back to the CPU although the KV cache is on a GPU, so that every step copies the cache.
LB_API bool lb_attends_on_cpu(const lb_context * context);
// Whether a GPU's attention reads or converts the cells of idle sequences too.
LB_API bool lb_reads_whole_cache(const lb_context * context);
// Fills a batch with the spans, whose tokens are concatenated in `tokens`. It then runs the batch and serves the sample
// requests. Unless `logits` is NULL, every output is copied there. It checks one row of logits of each span for NaN, so
// callers must leave room for a row even in a span with no outputs.
LB_API int32_t lb_step(lb_context * context, const lb_span * spans, int32_t n_spans,
                       const llama_token * tokens, lb_sample_request * requests, int32_t n_requests, float * logits);
// Starts computing a span that has no outputs, and does not wait for the GPUs. Its result is not checked until the next
// lb_step of the same sequence.
LB_API int32_t lb_queue(lb_context * context, lb_span span, const llama_token * tokens);
// A row from the last step, or NULL.
LB_API const float * lb_logits(lb_context * context, int32_t output);

// Performs the copies between sequences that some caches defer until the next step.
LB_API int32_t lb_finish_copies(lb_context * context);
// Replaces the context's LoRA adapters.
LB_API int32_t lb_set_adapters(lb_context * context, struct llama_adapter_lora ** adapters, float * scales,
                               size_t n);

// mtp.cpp and layers.cpp

typedef struct lb_mtp lb_mtp;

// Tells our CPU kernels that the model never generates, so they may use the faster matmul formats for encoders.
LB_API void       lb_mark_encoder(struct llama_model * model);
LB_API bool     lb_has_mtp(const struct llama_model * model);
// `own` is a context of type MTP. Each draft computes `length` tokens.
LB_API lb_mtp * lb_mtp_new(lb_context * target, lb_context * own, int32_t length);
LB_API void     lb_mtp_free(lb_mtp * mtp);
// Runs the MTP layers on the batch that the target has just evaluated.
LB_API int32_t lb_mtp_follow(lb_mtp * mtp, const lb_span * spans, int32_t n_spans, const llama_token * tokens);
// Drafts the tokens that follow `last`, which is not evaluated yet, and returns how many it wrote.
LB_API int32_t lb_mtp_draft(lb_mtp * mtp, llama_seq_id seq, llama_pos pos, llama_token last,
                              llama_token * out, int32_t capacity);
// Reports how many tokens of the last draft were accepted.
LB_API int32_t lb_mtp_accept(lb_mtp * mtp, llama_seq_id seq, int32_t n);

// embed.cpp

// Writes `width` values for each sequence, or for each token if there is no pooling. The KV cache is cleared first if the
// first span starts at position 0. Unless `segment` is NULL, it is added to the embeddings of each span's last `n_outputs`
// tokens, which is how BERT tells two texts apart.
LB_API int32_t lb_embed(lb_context * context, const lb_span * spans, int32_t n_spans,
                        const llama_token * tokens, const float * segment, float * out, int32_t width);

// media.cpp

typedef struct lb_projector_needs {
    uint64_t gpu_bytes;
    int32_t  image_tokens;   // the token limit that images are scaled to, or -1 if they have none
    int32_t  tokens_at_once; // the most tokens that an image needs in one micro-batch, or 0 if it can be split
} lb_projector_needs;

// Allocates nothing. For a file that cannot be loaded, all figures are 0.
LB_API lb_projector_needs lb_projector_measure(const char * path, struct mtmd_context_params params);
LB_API mtmd_context * lb_projector_new(const char * path, const struct llama_model * model,
                                       struct mtmd_context_params params);
// Decodes an image or audio, and splits it into chunks: text tokens, and media that has yet to be encoded.
LB_API mtmd_input_chunks * lb_media_chunks(mtmd_context * projector, const unsigned char * data, size_t size,
                                           bool audio, uint64_t max_pixels, float max_seconds);
// Encodes the first chunk, and as many of the following ones as fit in the projector's batch. It sets `*n` to the number
// encoded. The chunks must stay alive while the batch is in use.
LB_API mtmd_batch * lb_media_encode(lb_context * context, mtmd_context * projector,
                                    const mtmd_input_chunk ** chunks, size_t * n);
// Appends a chunk of that batch to a sequence.
LB_API int32_t lb_media_step(lb_context * context, mtmd_context * projector, mtmd_batch * batch,
                             const mtmd_input_chunk * chunk, llama_seq_id seq, llama_pos pos);

// chat.cpp

typedef struct lb_templates lb_templates;
typedef struct lb_parser    lb_parser;

// The identifiers in a template's code, except for attribute names. The list is empty if the template cannot be tokenized.
LB_API lb_fields      lb_template_variables(const char * source);
// An empty `source` takes the model's own template. It gives up once `*stop` is not zero.
LB_API lb_templates * lb_templates_new(const struct llama_model * model, const char * source, const int32_t * stop);
LB_API void           lb_templates_free(lb_templates * templates);
// Renders a JSON request, and returns the parser for its reply. The first field describes the reply's format in JSON. The
// other fields are the parts of the prompt, each preceded by a byte that is 1 if the part came from the request. It gives
// up once `*stop` is not zero.
LB_API lb_parser * lb_render(const lb_templates * templates, const char * request, const int32_t * stop,
                             lb_fields * out);
LB_API void        lb_parser_free(lb_parser * parser);
// `tokens` has an entry for each byte: the token that starts there, or -1. The fields are the
// content, the reasoning, and each call's id, name and arguments.
LB_API int32_t lb_parse(const lb_parser * parser, const char * text, const llama_token * tokens,
                        size_t size, bool partial, lb_fields * out);

#ifdef __cplusplus
}
#endif
#endif
