"""A wrapper for one llama.cpp context. Its owner does the locking and keeps track of the tokens."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamabind.backend.adapters import AdapterSet
from llamabind.backend.chain import Chain
from llamabind.backend.media import Block
from llamabind.backend.settings import Settings
from llamabind.backend.stopping import StopFlag
from llamabind.backend.weights import Kind, Weights
from llamabind.capi._library import ffi, lib
from llamabind.errors import DeviceLostError, InvalidInputError, NativeError, OutOfMemoryError
from llamabind.runtime import host, native
from llamabind.runtime.lifetime import Lifetime
from llamabind.runtime.threads import when_free

_WARM_UP_TOKENS = 64  # enough to use the kernels for prompt processing


class KVCacheFull(Exception):
    """The step did not fit in the KV cache, and added nothing."""


class Stopped(Exception):
    """The stop flag interrupted the step."""


class NotFinite(NativeError):
    """The step finished, but gave NaN or infinities. They have been removed from the KV cache."""


class SampleRequest(NamedTuple):
    """What to do with a row of logits. `n_top` asks for a log-probability and that many alternatives."""

    token: int | None = None
    chain: Chain | None = None
    mask: bytes | None = None  # a bit for each token that the chain may pick
    grammar: bool = False  # whether the chain's grammars apply
    n_top: int | None = None

    @classmethod
    def likeliest(cls) -> "SampleRequest":
        return cls()

    @classmethod
    def given(cls, token: int, n_top: int | None) -> "SampleRequest":
        return cls(token, n_top=n_top)

    @classmethod
    def sampled(
        cls, chain: Chain, mask: bytes | None, grammar: bool, n_top: int | None
    ) -> "SampleRequest":
        return cls(None, chain, mask, grammar, n_top)


class Sampled(NamedTuple):
    """The result of a `SampleRequest`. If `error` is set, `token` means nothing."""

    row: int  # among the step's logits, for `Runner.sample`
    token: int
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()
    error: BaseException | None = None


class Span(NamedTuple):
    """Consecutive tokens of a sequence. The last `n_outputs` give logits, which `sample_requests` read in order."""

    seq: int
    pos: int
    tokens: list[int]
    n_outputs: int
    sample_requests: Sequence[SampleRequest] = ()


def packed(spans: Sequence[Span]) -> tuple[list[tuple[int, ...]], int, list[int]]:
    """Convert spans to the arguments that the shim takes."""
    shapes: list[tuple[int, ...]] = [(s.seq, s.pos, len(s.tokens), s.n_outputs) for s in spans]
    return shapes, len(shapes), [token for span in spans for token in span.tokens]


class _NativeSampleRequests:
    """Sample requests as a C array, with the buffers that it points to."""

    def __init__(self, wanted: Sequence[tuple[int, SampleRequest]]) -> None:
        self._wanted = wanted
        self._fields = [self._describe(row, request) for row, request in wanted]
        self.raw = ffi.new("lb_sample_request[]", self._fields)

    @staticmethod
    def _describe(row: int, request: SampleRequest) -> dict[str, Any]:
        mask = ffi.NULL if request.mask is None else ffi.from_buffer("uint32_t[]", request.mask)
        return {
            "output": row,
            "sampler": request.chain.raw if request.chain else ffi.NULL,
            "mask": mask,
            "grammar": request.grammar,
            "token": -1 if request.token is None else request.token,
            "n_top": -1 if request.n_top is None else request.n_top,
            "top": ffi.new("lb_logprob[]", request.n_top) if request.n_top else ffi.NULL,
        }

    def results(self) -> list[Sampled]:
        return [self._result(*pair, raw) for pair, raw in zip(self._wanted, self.raw, strict=True)]

    @staticmethod
    def _result(row: int, request: SampleRequest, raw: Any) -> Sampled:
        if raw.status != lib.LB_OK:
            unusable = NativeError("The model gave no usable logits; its weights may be damaged.")
            error = request.chain.error(raw.status) if request.chain else unusable
            return Sampled(row, 0, error=error)
        if request.n_top is None:
            return Sampled(row, raw.token)
        best = [raw.top[i] for i in range(request.n_top)]
        top = [(entry.token, entry.logprob) for entry in best if entry.token >= 0]
        return Sampled(row, raw.token, raw.logprob, top)


class Runner:
    """A KV cache with its sequences, and the methods that run steps on it."""

    def __init__(
        self, life: Lifetime, weights: Weights, params: Any, partner: "Runner | None" = None
    ) -> None:
        """A runner shares its `partner`'s thread pool, because an idle pool would spin for a while."""
        self.weights = weights
        self.adapter_set: AdapterSet = ()
        self._may_reserve = True  # whether llama.cpp may reserve its graphs in the next step
        self._holder = holder = object()
        life.on_free.append(lambda: weights.adapters.keep(holder, ()))
        self._embeddings: Any = None  # the projector's output for the blocks in `_encoded`
        self._encoded: list[Block] = []
        self.stop = stop = StopFlag()  # interrupts the current step
        life.on_close.append(stop.set)
        cpus = host.usable_cpus() if weights.computes_on_cpu else 0
        shared = partner.context if partner else ffi.NULL
        with when_free(weights.creating):
            context = weights.adapters.reserving(
                lambda: lib.lb_context_new(weights.raw, params[0], stop.raw, cpus, shared)
            )
        self.context: Any = context
        if not context:
            raise weights.context_error()
        life.on_free.append(lambda: (lib.lb_context_free(context), stop))  # it reads the flag
        native.sync_logs()
        if lib.lb_attends_on_cpu(context):
            logging.getLogger("llamabind").warning(
                "The GPU has no flash attention for %s with these options, so attention runs on the "
                "CPU, which is much slower. Use kv_type='f16', and leave out flash_attention.",
                weights.headers[0].path.name,
            )

        self.reads_whole_cache: bool = lib.lb_reads_whole_cache(context)
        self.raw = lib.lb_context_raw(context)
        self._memory = lib.llama_get_memory(self.raw)
        if not params.embeddings and not (self._memory and lib.llama_get_causal_attn(self.raw)):
            raise InvalidInputError(
                "This is an encoder-only model, so it cannot generate. Use Embedder."
            )
        self.n_ctx: int = lib.llama_n_ctx(self.raw)
        self.n_batch: int = lib.llama_n_batch(self.raw)
        self.n_ubatch: int = lib.llama_n_ubatch(self.raw)
        self.threads: int = params.n_threads
        self.n_seq: int = params.n_seq_max
        self.n_outputs: int = params.n_outputs_max
        # A table of learned positions has no row past the trained length.
        self.max_length = self.n_ctx
        if not (weights.rotary or weights.recurrent) and weights.n_ctx_train:
            self.max_length = min(self.n_ctx, weights.n_ctx_train)
        self.recurrent = weights.recurrent
        # Whether the model overwrites part of a sequence's past, so that it cannot simply be rolled back.
        self.needs_checkpoints = weights.recurrent or weights.window > 0
        # Even then, a step can be rolled back if the sequence had at most this many tokens in it.
        self.undoable: int = lib.llama_n_rs_seq(self.raw) + 1 if weights.recurrent else self.n_batch

    @classmethod
    def for_text(
        cls, life: Lifetime, weights: Weights, settings: Settings, partner: "Runner | None" = None
    ) -> "Runner":
        """Create a context for generating text."""
        weights.require(Kind.GENERATOR)
        runner = cls(life, weights, weights.plan(settings), partner)
        runner.adapt(settings.adapter_set)
        return runner

    def step(
        self, spans: Sequence[Span], logits: NDArray[np.float32] | None = None
    ) -> list[list[Sampled]]:
        """Run one batch and each span's sample requests. With `logits`, every row is copied there.

        After a failure other than `KVCacheFull`, see `must_clear_kv`.
        """
        wanted: list[tuple[int, SampleRequest]] = []
        row = 0
        for span in spans:
            wanted += enumerate(span.sample_requests, row)
            row += span.n_outputs
        requests = _NativeSampleRequests(wanted)
        out = ffi.NULL if logits is None else ffi.from_buffer("float[]", logits)
        self._run(lambda: lib.lb_step(self.context, *packed(spans), requests.raw, len(wanted), out))
        sampled = iter(requests.results())
        return [[next(sampled) for _ in span.sample_requests] for span in spans]

    def _run(self, call: Callable[[], int]) -> None:
        self.check(self.weights.adapters.reserving(call) if self._may_reserve else call())
        self._may_reserve = False

    def warm_up(self) -> None:
        """Run a prompt and then one token, since a GPU loads or compiles each kernel on first use."""
        length = min(_WARM_UP_TOKENS, self.n_batch, self.max_length - 1)
        with contextlib.suppress(NotFinite):  # the first request will report it
            self.step([Span(0, 0, [0] * length, 1)])
            self.step([Span(0, length, [0], 1)])
        self.truncate(0, 0)

    def sample(self, row: int, request: SampleRequest) -> Sampled:
        """Sample again from a row of the last step's logits. Raises if sampling fails."""
        requests = _NativeSampleRequests([(row, request)])
        lib.lb_sample_from(requests.raw, lib.lb_logits(self.context, row), self.weights.vocab.size)
        [sampled] = requests.results()
        if sampled.error:
            raise sampled.error
        return sampled

    def queue(self, span: Span) -> None:
        """Start a span with no outputs, without waiting for the GPU. A `step` of its sequence must follow."""
        shape = span.seq, span.pos, len(span.tokens), 0
        self._run(lambda: lib.lb_queue(self.context, shape, span.tokens))

    def encode(self, blocks: Sequence[Block]) -> None:
        """Encode the first block for `step_block`, and as many more as fit in the projector's batch."""
        first = blocks[0]
        if any(first is block for block in self._encoded):
            return
        blocks = list(itertools.takewhile(lambda block: block.projector == first.projector, blocks))
        chunks, n = [block.raw for block in blocks], ffi.new("size_t *", len(blocks))
        if not (batch := lib.lb_media_encode(self.context, first.projector, chunks, n)):
            self.check(lib.lb_error_status())
        self._embeddings, self._encoded = ffi.gc(batch, lib.mtmd_batch_free), blocks[: n[0]]

    def step_block(self, seq: int, pos: int, block: Block) -> None:
        """Append part of an image or of audio to a sequence."""
        self.encode([block])
        batch = self._embeddings
        if block is self._encoded[-1]:
            self._embeddings, self._encoded = None, []
        self._run(
            lambda: lib.lb_media_step(self.context, block.projector, batch, block.raw, seq, pos)
        )

    def adapt(self, adapter_set: AdapterSet) -> None:
        if adapter_set == self.adapter_set:
            return
        adapters, keys = self.weights.adapters, [key for key, _ in adapter_set]
        # The context refers to the old ones until it has the new.
        adapters.keep(self._holder, keys + [key for key, _ in self.adapter_set])
        raw, scales = [adapters.raw[key] for key in keys], [scale for _, scale in adapter_set]
        self._may_reserve = True
        self.check(lib.lb_set_adapters(self.context, raw, scales, len(adapter_set)))
        self.adapter_set = adapter_set
        adapters.keep(self._holder, keys)

    def check(self, status: int) -> None:
        if status in (lib.LB_FULL, lib.LB_ABORTED):
            native.sync_logs(
                logging.DEBUG
            )  # llama.cpp logs warnings for these, but they are routine
            raise KVCacheFull if status == lib.LB_FULL else Stopped
        if status == lib.LB_NOT_FINITE:
            raise NotFinite(
                "The model gave no usable logits: its values are not finite. Lower the scale of "
                "any adapter; otherwise its weights may be damaged."
            )
        if status == lib.LB_DEVICE:
            raise DeviceLostError(
                f"The GPU failed while it was computing: {native.reason()}. Load the model again. "
                "If the GPU ran out of memory, use a lower n_ctx or gpu_layers."
            )
        if status != lib.LB_OK:
            reason = native.reason()
            kind = OutOfMemoryError if native.is_out_of_memory(reason) else NativeError
            raise kind(f"The model failed to run: {reason}")
        native.sync_logs()

    def length(self, seq: int) -> int:
        return int(lib.llama_memory_seq_pos_max(self._memory, seq) + 1)

    def truncate(self, seq: int, length: int) -> int:
        """Keep a sequence's first `length` positions, or none if it cannot roll back. Returns how many."""
        if length and lib.llama_memory_seq_rm(self._memory, seq, length, -1):
            window = 0 if self.weights.recurrent else self.weights.window
            if not window:
                return length
            # Removal succeeds even when the window before `length` is gone.
            if 0 <= lib.llama_memory_seq_pos_min(self._memory, seq) <= max(0, length - window + 1):
                return length
        lib.llama_memory_seq_rm(self._memory, seq, -1, -1)
        return 0

    def keeps_earlier_states(self, lengths: Collection[int]) -> bool:
        """Whether `undoable` holds after a step whose spans have these lengths.

        A recurrent model runs spans of unequal length in several micro-batches. A later one may move a
        sequence's state without its rollback states, and a rollback would then load another sequence's.
        """
        return not self.recurrent or (len(set(lengths)) == 1 and sum(lengths) <= self.n_ubatch)

    def moves_idle_states(self, seqs: Collection[int]) -> bool:
        """Whether a step over these sequences may move the recurrent states of others.

        llama.cpp makes a step's states contiguous, and records the moves before the graph performs them.
        """
        return self.recurrent and len(seqs) > 1

    def must_clear_kv(self, error: BaseException, seqs: Collection[int]) -> bool:
        """Whether the caller must `clear` the whole KV cache after a step over `seqs` has failed.

        If not, it truncates each of `seqs` to its earlier length. A recurrent state is lost either way.
        """
        return self.moves_idle_states(seqs) and not isinstance(error, NotFinite | KVCacheFull)

    def clear(self) -> None:
        """Empty the KV cache.

        Truncating each sequence is not enough after a failed step. Free recurrent cells would keep that
        step's records, and a new sequence would start from their stale contents instead of from zeros.
        """
        lib.llama_memory_clear(self._memory, False)

    def share(self, source: int, target: int) -> None:
        """Make `target` a copy of `source` that shares its cells."""
        lib.llama_memory_seq_rm(self._memory, target, -1, -1)
        lib.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        # A pending copy could otherwise overwrite a checkpoint that is restored next.
        if self.needs_checkpoints:
            self.check(lib.lb_finish_copies(self.context))

    @property
    def can_shift(self) -> bool:
        return (
            not self.needs_checkpoints
            and self.weights.rotary
            and lib.llama_memory_can_shift(self._memory)
        )

    def cut(self, seq: int, start: int, end: int) -> None:
        """Remove a range and move what follows into its place. Needs `can_shift`."""
        lib.llama_memory_seq_rm(self._memory, seq, start, end)
        lib.llama_memory_seq_add(self._memory, seq, end, -1, start - end)

    def snapshot_size(self, seq: int) -> int:
        return int(lib.llama_state_seq_get_size_ext(self.raw, seq, 0))

    def snapshot(self, seq: int, *, partial: bool = False) -> NDArray[np.uint8]:
        """Serialize a sequence's KV cache. With `partial`, only its recurrent state or sliding window."""
        flags = lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if partial else 0
        data = np.empty(lib.llama_state_seq_get_size_ext(self.raw, seq, flags), np.uint8)
        pointer = ffi.from_buffer("uint8_t[]", data)
        if not lib.llama_state_seq_get_data_ext(self.raw, pointer, len(data), seq, flags):
            raise NativeError("llama.cpp could not read out the KV cache.")
        return data

    def restore(self, seq: int, data: NDArray[np.uint8], *, partial: bool = False) -> bool:
        """Load the result of `snapshot`. On failure, the sequence is left empty."""
        flags = lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if partial else 0
        pointer = ffi.from_buffer("uint8_t[]", data)
        if len(data) and lib.llama_state_seq_set_data_ext(self.raw, pointer, len(data), seq, flags):
            return True
        native.sync_logs(logging.DEBUG)  # usually the KV cache is full, and the caller makes room
        self.truncate(seq, 0)
        return False
