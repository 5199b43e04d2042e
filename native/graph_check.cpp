// The CPU kernels assert on some values that come from the model file. This checks those values in the graph, before any
// thread computes it. Only the graph shows how a tensor or a number is used, whatever the model's architecture.
#include <algorithm>
#include <cstring>

#include "assertions.h"
#include "llama-ext.h"

namespace {

// Python recognizes this error by its first words.
[[noreturn]] void reject_header(const std::string & why) { throw lb::failure(LB_INVALID, "its header is wrong: " + why); }

// Returns the weight tensor that `operand` is or is a view of, or NULL if there is none.
const ggml_tensor * weight_of(const ggml_tensor * operand) {
    const ggml_tensor * base = operand->view_src ? operand->view_src : operand;
    const bool is_weight = base->buffer && ggml_backend_buffer_get_usage(base->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
    return is_weight ? base : nullptr;
}

bool widens_to_float(ggml_type type) { return type == GGML_TYPE_F32 || ggml_get_type_traits(type)->to_float; }

bool takes_type(const ggml_tensor * node, int index) {
    const ggml_type type = node->src[index]->type;
    switch (node->op) {
        case GGML_OP_ADD:
        case GGML_OP_SUB:
        case GGML_OP_MUL:
        case GGML_OP_DIV:
            return index == 0 ? widens_to_float(type) : type == GGML_TYPE_F32 || type == node->src[0]->type;
        case GGML_OP_MUL_MAT:
        case GGML_OP_MUL_MAT_ID:
            return index != 0 || widens_to_float(type);
        case GGML_OP_GET_ROWS:
            return type == GGML_TYPE_I32 || widens_to_float(type);
        case GGML_OP_ADD_ID:
        case GGML_OP_ROPE:
        case GGML_OP_SSM_CONV:
        case GGML_OP_SSM_SCAN:
            return type == GGML_TYPE_F32;
        default:
            return true;
    }
}

void check_rope(const ggml_tensor * node) {
    // The places in op_params are those of ggml_rope_impl.
    const int64_t   rotated  = node->op_params[1];
    const int32_t   mode     = node->op_params[2];
    const int32_t * sections = node->op_params + 11;
    const int64_t   skipped  = node->op_params[15];
    const int64_t   head     = node->ne[0];
    if (rotated < 0 || rotated % 2 != 0 || skipped + rotated > head) {
        reject_header("RoPE cannot rotate " + std::to_string(rotated) + " of a head's " + std::to_string(head) + " dimensions");
    }
    if (mode & GGML_ROPE_TYPE_MROPE) {
        const int64_t spatial = int64_t(sections[0]) + sections[1] + sections[2];
        if (*std::min_element(sections, sections + GGML_MROPE_SECTIONS) < 0 || spatial == 0 || spatial + sections[3] > head) {
            reject_header("RoPE's sections do not fit a head of " + std::to_string(head) + " dimensions");
        }
    }
}

void check_node(const ggml_tensor * node) {
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        const ggml_tensor * weight = node->src[i] ? weight_of(node->src[i]) : nullptr;
        if (weight && !takes_type(node, i)) {
            reject_header(std::string(weight->name) + " has type " + ggml_type_name(weight->type) + ", which " +
                   ggml_op_name(node->op) + " does not support");
        }
    }
    switch (node->op) {
        case GGML_OP_ROPE:
            check_rope(node);
            break;
        case GGML_OP_NORM:
        case GGML_OP_RMS_NORM:
        case GGML_OP_L2_NORM: {
            float epsilon;
            std::memcpy(&epsilon, node->op_params, sizeof epsilon);
            if (!(epsilon >= 0)) {
                reject_header("a norm's epsilon is negative or not a number");
            }
            break;
        }
        default:
            break;
    }
}

std::string metadata(const llama_model * model, const std::string & key) {
    char value[128];
    return llama_model_meta_val_str(model, key.c_str(), value, sizeof value) < 0 ? "" : value;
}

bool declares_empty_rope(const llama_model * model) {
    const std::string key = metadata(model, "general.architecture") + ".rope.dimension_count";
    return llama_model_rope_type(model) != LLAMA_ROPE_TYPE_NONE &&
           (metadata(model, key) == "0" || metadata(model, key + "_swa") == "0");
}

} // namespace

ggml_cgraph * lb::check_graph(llama_context * context, const llama_context_params & params) {
    // These are the sizes that llama.cpp has just reserved for, so no buffer changes.
    const uint32_t n_tokens  = std::min(llama_n_ctx(context), llama_n_ubatch(context));
    const bool     limited   = params.n_outputs_max && !llama_model_has_encoder(llama_get_model(context));
    const uint32_t n_outputs = limited ? std::min(n_tokens, params.n_outputs_max) : n_tokens;
    ggml_cgraph *  graph     = llama_graph_reserve(context, n_tokens, llama_n_seq_max(context), n_outputs);
    if (!graph) {
        throw failure(LB_FAILED, "out of memory");
    }
    bool rotates = false;
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        const ggml_tensor * node = ggml_graph_node(graph, i);
        check_node(node);
        rotates = rotates || node->op == GGML_OP_ROPE;
    }
    // Without a RoPE op, the tensor of positions is never allocated, but llama.cpp would still write to it.
    if (!rotates && declares_empty_rope(llama_get_model(context))) {
        reject_header("its RoPE rotates no dimensions");
    }
    return graph;
}
