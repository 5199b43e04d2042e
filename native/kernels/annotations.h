// Facts that the shim knows and that a graph does not record. They are stored in fields that ggml does not use in a leaf
// tensor.
#pragma once

#include <cstring>

#include "ggml.h"

namespace lb::kernels {

constexpr int32_t encoder_mark = 0x6c62656e, cache_mark = 0x6c626b76;

inline void mark_encoder_weights(ggml_tensor * weights) { weights->op_params[0] = encoder_mark; }

// mtmd does not expose its tensors, so those of an image or audio encoder are recognized by their names.
inline bool is_encoder_weights(const ggml_tensor * weights) {
    const bool is_projector_weights = (weights->name[0] == 'v' || weights->name[0] == 'a') && std::strncmp(weights->name + 1, ".blk.", 5) == 0;
    return weights->op == GGML_OP_NONE && (weights->op_params[0] == encoder_mark || is_projector_weights);
}

// `positions` has the position of each cell's token. It goes into `extra`, which is never sent to an RPC worker.
inline void set_positions(ggml_tensor * keys, const int32_t * positions) {
    keys->op_params[0] = cache_mark;
    keys->extra        = const_cast<int32_t *>(positions);
}

// Returns null if the keys are not a view of a KV cache.
inline const int32_t * positions_of(const ggml_tensor * keys) {
    const ggml_tensor * cache = keys->view_src;
    const bool is_known = cache && cache->op == GGML_OP_NONE && cache->op_params[0] == cache_mark && keys->view_offs == 0 && keys->nb[1] == cache->nb[1];
    return is_known ? static_cast<const int32_t *>(cache->extra) : nullptr;
}

} // namespace lb::kernels
