"""Single ggml ops on random operands: `python -m tests.kernels.graphs KIND COUNT OUTPUT`.

It saves each result, and for an op that we know, its float64 reference and the error allowed.
The kernels are chosen once for a process, so each side of a comparison runs this by itself.
"""

import sys

import gguf
import numpy as np

import llamabind as lb
from llamabind.backend import system
from llamabind.capi import ffi, lib
from tests.kernels import reference

Type = gguf.GGMLQuantizationType
# Where a block keeps its 16-bit scales. Any other bytes are valid, except MXFP4's exponent.
HALVES = {Type.Q4_K: [0, 2], Type.Q5_K: [0, 2], Type.Q6_K: [208], Type.IQ4_XS: [0], Type.MXFP4: []}
HALVES |= {Type.Q4_0: [0], Type.Q5_0: [0], Type.Q5_1: [0, 2], Type.Q8_0: [0], Type.IQ4_NL: [0]}
HALVES |= {Type.Q2_K: [80, 82], Type.Q3_K: [108], Type.IQ3_XXS: [0], Type.IQ3_S: [0]}
HALVES |= {Type.IQ2_XXS: [0], Type.IQ2_XS: [0], Type.IQ2_S: [0]}
FLOATS = [Type.F32, Type.F16, Type.BF16]
OURS = [*HALVES, *FLOATS]
HALVES[Type.Q4_1] = [0, 2]


class Graph:
    """Each tensor has a buffer of its own, so that the sanitizer sees a read past its end."""

    def __init__(self):
        self.ctx = lib.ggml_init({"mem_size": 1 << 20, "mem_buffer": ffi.NULL, "no_alloc": True})
        self.buffers = []
        self.expected = None  # where an op must equal other ops: their result, and no error

    def tensor(self, kind, shape, data=None):
        """`shape` is NumPy's, in elements."""
        tensor = lib.ggml_new_tensor(self.ctx, kind, len(shape), [int(n) for n in shape[::-1]])
        self.allocate(tensor)
        if data is not None:
            ffi.memmove(tensor.data, np.ascontiguousarray(data), lib.ggml_nbytes(tensor))
        return tensor

    def array(self, values, kind=Type.F32):
        return self.tensor(kind, values.shape, gguf.quantize(values.astype(np.float32), kind))

    def swapped(self, tensor):
        """A view with the two middle axes exchanged, as llama.cpp passes its heads."""
        return lib.ggml_permute(self.ctx, tensor, 0, 2, 1, 3)

    def compute(self, op, threads):
        self.allocate(op)
        output = np.frombuffer(ffi.buffer(op.data, lib.ggml_nbytes(op)), np.float32)
        output[:] = reference.UNWRITTEN
        graph = lib.ggml_new_graph_custom(self.ctx, 16, False)
        lib.ggml_build_forward_expand(graph, op)
        backend = lib.ggml_backend_init_by_type(lib.GGML_BACKEND_DEVICE_TYPE_CPU, ffi.NULL)
        registry = lib.ggml_backend_dev_backend_reg(lib.ggml_backend_get_device(backend))
        address = lib.ggml_backend_reg_get_proc_address(registry, b"ggml_backend_set_n_threads")
        ffi.cast("void (*)(ggml_backend_t, int)", address)(backend, threads)
        assert lib.ggml_backend_graph_compute(backend, graph) == lib.GGML_STATUS_SUCCESS
        result = output.reshape(-1, op.ne[0]).copy()
        lib.ggml_backend_free(backend)
        return result

    def close(self):
        for buffer in self.buffers:
            lib.ggml_backend_buffer_free(buffer)
        lib.ggml_free(self.ctx)

    def allocate(self, tensor):
        kind = lib.ggml_backend_cpu_buffer_type()
        self.buffers.append(lib.ggml_backend_buft_alloc_buffer(kind, lib.ggml_nbytes(tensor)))
        base = lib.ggml_backend_buffer_get_base(self.buffers[-1])
        lib.ggml_backend_tensor_alloc(self.buffers[-1], tensor, base)


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def weights(graph, random, kind, shape, has_extremes=True):
    if kind in FLOATS:  # the spreads reach both ends of F16's range
        values = random.standard_t(3, shape).clip(-60, 60) * pick(random, 0.02, 0.02, 1e-6, 1e3)
        values[random.random(shape[:-1]) < 0.2] = pick(random, 0, 65504, -1)  # the largest sums
        return maybe_of_encoder(random, graph.array(values, kind))
    size, n_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (np.prod(shape) // size, n_bytes), np.uint8)
    extreme = pick(random, 0, 127, 128, 0x77, 255)  # these give each type's largest sums
    blocks[random.random(len(blocks)) < pick(random, 0.1, 0.1, 0.9) * has_extremes] = extreme
    spread = pick(random, 0.01, 0.01, 1e-6, 1e4)  # the last two reach both ends of F16's range
    for at in HALVES[kind]:
        scales = random.normal(0, spread, (len(blocks), 1)).astype(np.float16)
        scales[1 + at % 7 :: 11] = 0  # in different blocks for a type's scales and its minimums
        blocks[:, at : at + 2] = scales.view(np.uint8)
    if kind is Type.MXFP4:
        blocks[:, 0] = random.integers(0, 6, len(blocks)) + pick(random, 120, 120, 60, 200)
        blocks[random.random(len(blocks)) < 0.05, 0] = pick(random, 0, 1, 2)
    return maybe_of_encoder(random, graph.tensor(kind, shape, blocks))


def maybe_of_encoder(random, tensor):
    tensor.op_params[0] = pick(random, 0, reference.ENCODER_MARK)
    return tensor


def activations(random, shape):
    """Whole multiples of a half-precision scale, which rounding to bytes leaves as they are."""
    most = pick(random, 127, 127, 17)  # within 17, no kernel needs to limit their sums
    values = random.integers(-most, most + 1, shape)
    values[..., ::32], values[..., 1::32] = pick(random, -127, 127), 0
    rows = values.reshape(-1, shape[-1])
    rows[random.random(len(rows)) < 0.15] = pick(random, -127, 0, 127)
    return values * np.exp(random.uniform(-6, 2, (*shape[:-1], 1))).astype(np.float16).astype(float)


def matrix_shape(random):
    kind = pick(random, *OURS)
    size = gguf.GGML_QUANT_SIZES[kind][0]
    width = random.integers(1, pick(random, 256, 1280, 1280) // size + 1) * size
    return kind, pick(random, 1, 7, 8, 16, 33, 100, 264), width


def matmul(graph, random):
    kind, rows, width = matrix_shape(random)
    tokens = pick(random, 1, 2, 3, 4, 5, 12, 13, 31, 32, 33, 70, 131)
    batches = pick(random, (1, 1), (1, 1), (1, 3), (2, 2))
    inputs = graph.array(activations(random, (*batches, tokens, width)))
    if random.random() < 0.3:
        inputs = graph.swapped(inputs)
    return lib.ggml_mul_mat(graph.ctx, weights(graph, random, kind, (rows, width)), inputs)


def ordinary_matmul(graph, random):
    """Its activations must be rounded."""
    kind, width = (
        pick(random, *(kind for kind in OURS if kind not in FLOATS)),
        pick(random, 1024, 2048),
    )
    inputs = graph.array(random.standard_t(5, (pick(random, 7, 20), width)))
    matrix = weights(graph, random, kind, (100, width), has_extremes=False)
    return lib.ggml_mul_mat(graph.ctx, matrix, inputs)


def lone_tokens(graph, random):
    """A matmul of many tokens. Each token's result must be what it gives alone, or among a few."""
    kind, rows, width = matrix_shape(random)
    matrix, values = weights(graph, random, kind, (rows, width)), random.standard_t(3, (40, width))
    parts = [
        lib.ggml_mul_mat(graph.ctx, matrix, graph.array(p))
        for p in np.split(values, [1, 5, 12, 25])
    ]
    apart = np.concatenate([graph.compute(op, pick(random, 1, 2, 3)) for op in parts])
    graph.expected = apart, np.array(0)
    return lib.ggml_mul_mat(graph.ctx, matrix, graph.array(values))


def experts(graph, random):
    kind, rows, width = matrix_shape(random)
    n_experts, tokens = pick(random, 1, 4, 9), pick(random, 1, 2, 7, 40, 130)
    used = random.integers(1, min(n_experts, 3) + 1)
    ids = np.array([random.permutation(n_experts) for _ in range(tokens)], np.int32)
    ids[random.random(ids.shape) < pick(random, 0, 0.2)] = -1
    ranked = graph.tensor(Type.I32, ids.shape, ids)
    chosen = lib.ggml_view_2d(graph.ctx, ranked, used, tokens, ranked.nb[1], 0)
    inputs = graph.array(activations(random, (tokens, pick(random, 1, used), width)))
    matrices = weights(graph, random, kind, (n_experts, rows, width))
    return lib.ggml_mul_mat_id(graph.ctx, matrices, inputs, chosen)


def mask_values(random, slices, tokens, columns):
    column, token = np.arange(columns), np.arange(tokens)[:, None]
    place = columns * pick(random, 1, 1, 0.4) - tokens + token
    seen = pick(
        random,
        column <= place,
        (column <= place) & (column > place - pick(random, 3, 100)),  # a sliding window
        (column <= place) & (random.integers(0, 3, columns) == token * 3 // tokens),  # sequences
        random.random((slices, 1, tokens, columns)) < pick(random, 0.01, 0.5, 0.95),
    )
    bias = random.normal(0, pick(random, 0, 1), (slices, 1, tokens, columns))
    return np.where(seen, bias, -np.inf)


def attention(graph, random, alibi=0.0, kinds=(Type.F16, Type.F16, Type.Q8_0, Type.Q4_0)):
    key_kind = pick(random, *kinds)
    value_kind = pick(random, key_kind, key_kind, *kinds)
    sizes = (8, 24, 64, 72, 128) if key_kind is value_kind is Type.F16 else (32, 64, 96, 128)
    sizes = pick(random, sizes, sizes, sizes, (256, 512, 576))
    key_size = pick(random, *sizes)
    value_size = pick(random, key_size, key_size, *sizes)
    kv_heads, group = pick(random, (1, 1), (5, 1), (3, 2), (2, 3), (2, 4), (1, 7), (1, 100))
    tokens = pick(random, 1, 1, 1, 2, 5, 33, 101) if group < 100 else pick(random, 1, 2)
    slices, cells = pick(random, 1, 1, 3), pick(random, 1, 13, 64, 100, 256, 531, 1100)
    has_lists, has_mask = pick(random, (True, True), (False, True), (False, True), (False, False))

    def cache(size, kind):
        shape = (1 if has_lists else slices, cells, kv_heads, size)
        return graph.swapped(graph.array(random.normal(size=shape), kind))

    # Upstream rounds the queries to the keys' type, which leaves these as they are.
    queries = random.integers(-127, 128, (slices, tokens, kv_heads * group, key_size))
    queries[..., ::32] = 127
    operands = [graph.swapped(graph.array(queries / 64))]
    operands += [cache(key_size, key_kind), cache(value_size, value_kind), ffi.NULL]
    mask, build = mask_values(random, slices, tokens, cells), lib.ggml_flash_attn_ext
    if has_lists:
        lists = np.array([random.permutation(cells) for _ in range(slices)], np.int32)
        padding = random.random(cells) < pick(random, 0, 0.1)
        lists[:, padding], mask[..., padding] = -1, -np.inf  # ggml asks that padding be masked
        operands.append(graph.tensor(Type.I32, lists.shape, lists))
        build = lib.ggml_flash_attn_ext_rows
    if has_mask or alibi:
        operands[3] = graph.array(mask, Type.F16)
    scale, cap = pick(random, 1, 1, 30) / key_size**0.5, pick(random, 0, 0, 2, 50)
    op = build(graph.ctx, *operands, scale, alibi, cap)
    if random.random() < 0.3:
        lib.ggml_flash_attn_ext_add_sinks(op, graph.array(random.normal(0, 3, kv_heads * group)))
    return op


def delta_net(graph, random, gate_for_each_column=False):
    size, (key_heads, heads) = pick(random, 8, 40, 128), pick(random, (1, 1), (2, 4), (3, 3))
    sequences, tokens = pick(random, 1, 1, 3), pick(random, 1, 1, 2, 5, 70)

    def unit_vectors():  # a view, as llama.cpp passes them
        values = random.normal(size=(sequences, key_heads, tokens, size))
        return graph.swapped(graph.array(values / np.linalg.norm(values, axis=3, keepdims=True)))

    each = (sequences, tokens, heads)
    gates = -random.exponential(
        pick(random, 0.01, 1, 50), (*each, 1 + gate_for_each_column * (size - 1))
    )
    operands = [unit_vectors(), unit_vectors(), graph.array(random.normal(size=(*each, size)))]
    operands += [graph.array(gates), graph.array(random.random((*each, 1)))]
    operands.append(graph.array(random.normal(size=(sequences, heads, size, size))))
    return lib.ggml_gated_delta_net(graph.ctx, *operands, pick(random, 1, 1, 3))


def convolution(graph, random):
    taps, channels = pick(random, 3, 4, 4), pick(random, 8, 72, 256)
    sequences, tokens = pick(random, 1, 1, 3), pick(random, 1, 2, 7, 8, 9, 16, 70)
    inputs = graph.array(random.normal(size=(sequences, channels, taps - 1 + tokens)))
    return lib.ggml_ssm_conv(graph.ctx, inputs, graph.array(random.normal(size=(channels, taps))))


def extremes(graph, random, largest):
    values = random.normal(
        0, pick(random, 0.01, 1, 100), (pick(random, 1, 3), random.integers(20, 900))
    )
    values[0, :2] = -np.inf, largest
    return graph.array(values)


def tanh(graph, random):
    return lib.ggml_tanh(graph.ctx, extremes(graph, random, np.inf))


def gelu(graph, random):
    return lib.ggml_gelu(graph.ctx, extremes(graph, random, 1e25))


def encoder_rows(graph, random):
    """Rows that are padded, cast to F16 and back, and normalized."""
    shape = (*random.integers(1, 6, 3), 16 * random.integers(1, 40))
    rows = graph.array(random.normal(pick(random, 0, 3), 1, shape) * pick(random, 1e-4, 1, 1e3))
    padded = lib.ggml_pad(graph.ctx, rows, 0, 0, pick(random, 0, 1, 7), 0)
    graph.allocate(padded)
    halves = lib.ggml_cast(graph.ctx, graph.swapped(padded), Type.F16)
    graph.allocate(halves)
    floats = lib.ggml_cast(graph.ctx, halves, Type.F32)
    graph.allocate(floats)
    return lib.ggml_norm(graph.ctx, floats, pick(random, 1e-12, 1e-5))


def unknown(graph, random):
    """Ops that differ from a known one in one respect."""
    choice = random.integers(7)
    if choice == 6:
        return delta_net(graph, random, gate_for_each_column=True)
    if choice == 0:
        return attention(graph, random, alibi=8.0)
    if choice == 1:
        return attention(graph, random, kinds=(Type.BF16, Type.Q5_0))
    if choice in (2, 3):
        kind, shape = pick(random, (Type.Q4_1, (16, 256)), (Type.Q4_K, (2, 16, 256)))
        inputs = graph.array(activations(random, (2, 5, shape[-1])))
        return lib.ggml_mul_mat(graph.ctx, weights(graph, random, kind, shape), inputs)
    op = pick(random, matmul, experts, attention, delta_net, convolution)(graph, random)
    if choice == 4:
        op.src[7] = graph.array(np.zeros(1))
    else:
        op.op_params[9] = 1
    return op


if __name__ == "__main__":
    lb.devices()
    kind, arrays = sys.argv[1], {}
    for seed in range(int(sys.argv[2])):
        graph, random = Graph(), np.random.default_rng(seed)
        op = globals()[kind](graph, random)
        threads = pick(random, 12, 32) if seed % 10 == 0 else pick(random, 1, 1, 2, 2, 3, 5)
        arrays[f"result {seed}"] = graph.compute(op, threads)
        if kind != "unknown" and system.kernels() != "upstream":
            arrays[f"expected {seed}"], arrays[f"allowed {seed}"] = graph.expected or getattr(
                reference, kind
            )(op)
        graph.close()
    np.savez(sys.argv[3], **arrays)
