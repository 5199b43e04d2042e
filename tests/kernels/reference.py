"""What each op should give, in float64, and the error allowed. They read the op's own operands."""

import gguf
import numpy as np

from llamabind.backend import system
from llamabind.capi import ffi, lib

Type = gguf.GGMLQuantizationType
ENCODER_MARK = 0x6C62656E  # from native/kernels/annotations.h
LIMITED = (Type.IQ4_NL, Type.IQ4_XS, Type.IQ3_XXS, Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S)
UNWRITTEN = 12345  # what a result holds before its op runs


def read(tensor):
    """All four axes, in NumPy's order."""
    kind = Type(tensor.type)
    raw = np.frombuffer(ffi.buffer(tensor.data, lib.ggml_nbytes(tensor)), np.uint8)
    shape = (*list(tensor.ne)[:0:-1], lib.ggml_row_size(kind, tensor.ne[0]))
    rows = np.lib.stride_tricks.as_strided(raw, shape, (*list(tensor.nb)[:0:-1], 1)).copy()
    return rows.view(np.int32) if kind is Type.I32 else gguf.dequantize(rows, kind).astype(float)


def is_limited(weights):
    """Whether AVX2 scales the activations down where a sum could overflow."""
    kinds = (*LIMITED, Type.Q8_0) if weights.op_params[0] == ENCODER_MARK else LIMITED
    return weights.type in kinds and system.kernels() == "avx2"


def multiply(weights, matrix, inputs):
    allowed = 1e-5 * np.abs(inputs) @ np.abs(matrix).T + 1e-25
    if weights.type in (Type.F16, Type.BF16) and weights.op_params[0] == ENCODER_MARK:
        # Both sides are rounded to 11,585 steps: allow six standard deviations.
        largest = [np.abs(side).max(axis=1) for side in (inputs, matrix)]
        norms = [np.linalg.norm(side, axis=1) for side in (inputs, matrix)]
        allowed += (
            6 / 11585 / 12**0.5 * (np.outer(largest[0], norms[1]) + np.outer(norms[0], largest[1]))
        )
    if is_limited(weights):
        # Large activations are rounded to as few as 31 steps: allow six standard deviations.
        largest = np.abs(inputs).max(axis=1, keepdims=True)
        is_large = (np.abs(inputs) > 0.2 * largest).mean(axis=1, keepdims=True) > 0.1
        is_large |= weights.type == Type.Q8_0  # a single one is too large for these weights
        allowed += is_large * 6 * largest / 31 / 12**0.5 * np.linalg.norm(matrix, axis=1)
    return inputs @ matrix.T, allowed


def matmul(op):
    inputs = read(op.src[1])
    return multiply(op.src[0], read(op.src[0])[0, 0], inputs.reshape(-1, inputs.shape[-1]))


def ordinary_matmul(op):
    """The allowed error is given as a multiple of upstream's error."""
    kind = Type(op.src[0].type)
    if kind in (Type.IQ4_NL, Type.IQ4_XS, Type.Q8_0) and is_limited(op.src[0]):
        return matmul(op)[0], np.array(3)
    # Upstream rounds the activations for a block of 256 weights with one scale, and we with eight.
    return matmul(op)[0], np.array(0.8 if gguf.GGML_QUANT_SIZES[kind][0] == 256 else 1.02)


def experts(op):
    matrices, ids = read(op.src[0])[0], read(op.src[2])[0, 0]
    inputs = np.broadcast_to(read(op.src[1])[0], (*ids.shape, matrices.shape[-1]))
    both = np.zeros((2, *ids.shape, op.ne[0]))
    for expert, matrix in enumerate(matrices):
        both[:, ids == expert] = multiply(op.src[0], matrix, inputs[ids == expert])
    return both.reshape(2, -1, op.ne[0])


def attention(op):
    queries, keys, values, mask, sinks, lists = (read(s) if s else None for s in op.src[0:6])
    scale, _, cap = ffi.cast("float *", op.op_params)[0:3]
    if lists is not None:
        keys, values = (cache[0][:, lists[0, 0]].swapaxes(0, 1) for cache in (keys, values))
    slices, heads, tokens, size = queries.shape
    by_kv_head = (slices, keys.shape[1], -1)
    scores = scale * queries.reshape(*by_kv_head, size) @ keys.swapaxes(2, 3)
    scores = scores.reshape(slices, heads, tokens, -1)
    if cap:
        scores = cap * np.tanh(scores / cap)
    if mask is not None:
        scores += mask
    sink = -1e30 if sinks is None else sinks.reshape(heads, 1, 1)
    highest = np.maximum(scores.max(axis=3, keepdims=True), sink)
    weights = np.exp(scores - highest)
    weights /= weights.sum(axis=3, keepdims=True) + np.exp(sink - highest)
    outputs = weights.reshape(*by_kv_head, weights.shape[-1]) @ values
    outputs = outputs.reshape(slices, heads, tokens, -1).swapaxes(1, 2).reshape(-1, op.ne[0])
    return outputs, 2e-4 * np.abs(outputs).max(axis=1, keepdims=True) + 1e-12


def delta_net(op):
    queries, keys, values, gates, betas, state = map(read, op.src[0:6])
    repeats = (1, 1, values.shape[2] // keys.shape[2], 1)
    queries, keys = np.tile(queries, repeats), np.tile(keys, repeats)
    outputs, states = np.empty_like(values), [np.full_like(state, UNWRITTEN)] * op.op_params[0]
    for token in range(values.shape[1]):
        key, query = keys[:, token], queries[:, token]
        state = state * np.exp(gates[:, token, :, :, None])
        change = (values[:, token] - np.einsum("shrc,shc->shr", state, key)) * betas[:, token]
        state = state + np.einsum("shr,shc->shrc", change, key)
        outputs[:, token] = np.einsum("shrc,shc->shr", state, query) / len(key[0, 0]) ** 0.5
        states = [state, *states[:-1]]
    expected = np.concatenate([outputs, *states], axis=None).reshape(-1, op.ne[0])
    return expected, np.array(1e-5)


def convolution(op):
    inputs, filters = read(op.src[0])[0], read(op.src[1])[0, 0]
    windows = np.lib.stride_tricks.sliding_window_view(inputs, filters.shape[1], axis=2)
    return np.einsum("sctk,ck->stc", windows, filters).reshape(-1, op.ne[0]), np.array(1e-5)


def tanh(op):
    return np.tanh(read(op.src[0])[0, 0]), np.array(3e-7)


def gelu(op):
    x = np.maximum(read(op.src[0])[0, 0].astype(float), -20)
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))), 1e-6 * np.abs(x)


def encoder_rows(op):
    padded = op.src[0].src[0].src[0].src[0]
    x = read(padded.src[0])
    x = np.pad(x, [(0, 0), (0, padded.ne[2] - x.shape[1]), (0, 0), (0, 0)])
    x = x.swapaxes(1, 2).reshape(-1, op.ne[0]).astype(np.float16).astype(float)
    epsilon = ffi.cast("float *", op.op_params)[0]
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + epsilon), np.array(
        1e-5
    )
