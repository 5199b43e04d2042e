// What the shim knows and a graph does not say. It is kept in parameters of tensors that are no ops, which ggml leaves unused.
#pragma once

#include "ggml.h"

namespace lb::kernels {

constexpr int32_t encoder_mark = 0x6c62656e;

inline void mark_as_of_encoder(ggml_tensor * weights) { weights->op_params[0] = encoder_mark; }

inline bool is_of_encoder(const ggml_tensor * weights) { return weights->op == GGML_OP_NONE && weights->op_params[0] == encoder_mark; }

} // namespace lb::kernels
