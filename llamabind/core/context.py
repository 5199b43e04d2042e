"""`Context`: a KV cache that the caller decodes tokens into and samples from."""

import functools
import os
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from llamabind import checks
from llamabind.backend import statefile
from llamabind.backend.runner import Runner, Stopped
from llamabind.backend.settings import Settings
from llamabind.backend.weights import Weights
from llamabind.core.batch import Batch
from llamabind.core.memory import Memory, check_seq
from llamabind.core.sampler import Sampler
from llamabind.core.sequences import Sequences
from llamabind.errors import BusyError, ContextOverflowError, InvalidInputError
from llamabind.runtime import native
from llamabind.runtime.lifetime import Handle, Lifetime
from llamabind.samplers import Greedy
from llamabind.text import utf8_decoder
from llamabind.tokens import distinct_cells

_MAX_INLINE_TOKENS = 16  # a longer decode runs on another thread, so that Ctrl-C can stop it

P = ParamSpec("P")
T = TypeVar("T")


def _exclusive(
    method: Callable[Concatenate["Context", P], T],
) -> Callable[Concatenate["Context", P], T]:
    """Give a method exclusive use of the context. A second thread gets `BusyError`."""

    @functools.wraps(method)
    def wrapper(self: "Context", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._use(functools.partial(method, self, *args, **kwargs))

    return wrapper


class Context(Handle):
    """A KV cache and its compute threads, for one caller at a time. Make one with `Model.context`."""

    def __init__(self, model: Handle, weights: Weights, settings: Settings) -> None:
        self._model, self._weights, self._settings = model, weights, settings
        self._stream: tuple[object, int] | None = None  # the open stream, and its thread
        self._life = Lifetime("Context", model._life)
        self._runner = self._life.build(lambda: Runner.for_text(self._life, weights, settings))
        self._held = Sequences(self._runner)

    def _describe(self) -> str:
        held = sum(map(len, self._held.tokens))
        return f"n_ctx={self.n_ctx}, n_seq={self.n_seq}, holding {held} tokens"

    @property
    def handle(self) -> Any:
        """The `llama_context *`, for `llamabind.capi`. It is valid while this context is open.

        Do not change the KV cache through it, because this object keeps its own record of the tokens.
        """
        self._life.check()
        return self._runner.raw

    @property
    def n_ctx(self) -> int:
        """How many tokens all sequences together can hold."""
        self._life.check()
        return self._runner.n_ctx

    @property
    def n_seq(self) -> int:
        """The number of sequences. Their ids count from 0."""
        self._life.check()
        return self._runner.n_seq

    @property
    def memory(self) -> Memory:
        """The sequences in the KV cache, with methods to read, shorten and copy them."""
        self._life.check()
        return Memory(self._use, self._held)

    @_exclusive
    def decode(self, tokens_or_batch: Iterable[int] | Batch) -> None:
        """Evaluate `tokens_or_batch`: a `Batch`, or tokens to append to sequence 0.

        If the decode fails, no token is added.
        """
        if isinstance(tokens_or_batch, Batch):
            batch = tokens_or_batch
        else:
            batch = Batch()
            batch.add(tokens_or_batch)
        if not batch._parts:
            raise InvalidInputError("The batch is empty. Add tokens to it first.")
        parts = [
            (check_seq(self._held, seq), checks.tokens(tokens, self._weights.vocab.size), n_outputs)
            for seq, tokens, n_outputs in batch._parts
        ]
        self._append(parts)

    @_exclusive
    def logits(self, index: int = -1) -> NDArray[np.float32]:
        """A copy of the logits of output number `index` of the last decode, one for each token id."""
        return self._row(index).copy()

    @_exclusive
    def sample(self, sampler: Sampler, index: int = -1) -> int:
        """Pick a token from output number `index` of the last decode. `sampler` records it."""
        return self._sample(self._check_sampler(sampler), index)

    @_exclusive
    def stream(
        self,
        prompt: str | Iterable[int],
        *,
        sampler: Sampler | None = None,
        max_tokens: int | None = None,
        parse_special: bool = False,
    ) -> Generator[str, None, None]:
        """Append `prompt` to sequence 0, and yield text until the model stops or the context is full.

        Args:
            prompt: Text or token ids. An empty one continues what the context holds.
            sampler: The sampler that picks each token. The default is greedy.
            max_tokens: The maximum number of tokens to generate.
            parse_special: Whether the text of a control token becomes that token.
        """
        held = self._held
        vocab = self._weights.vocab
        limit = self.n_ctx if max_tokens is None else checks.integer("max_tokens", max_tokens)
        checks.flag("parse_special", parse_special)
        if isinstance(prompt, str):
            tokens = vocab.tokenize(prompt, False, parse_special)
            if tokens and not held.tokens[0]:
                tokens = vocab.begin(tokens)
        else:
            tokens = checks.tokens(prompt, vocab.size)
        if not tokens and not held.tokens[0]:
            raise InvalidInputError("The prompt and the context are both empty. Give a prompt.")
        if sampler is None:
            sampler = Sampler(self._model, self._weights, [Greedy()])
        return self._generate(tokens, self._check_sampler(sampler), limit, held.edits)

    @_exclusive
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every sequence to the file `path`, atomically. Only this user can read it."""
        held = self._held
        used = max((seq + 1 for seq, tokens in enumerate(held.tokens) if tokens), default=0)
        follows = held.continues_first or held.logits_due
        header = {
            "kind": "context",
            "sequences": held.tokens[:used],
            "continues_first": follows,
        }
        blobs = [functools.partial(self._runner.snapshot, seq) for seq in range(used)]
        last_row = held.logits[-1:].ravel().view(np.uint8).copy
        settings = self._settings.cache_format()
        statefile.write(
            checks.path("path", path), self._weights, settings, header, [*blobs, last_row]
        )

    @_exclusive
    def load(self, path: str | os.PathLike[str]) -> None:
        """Replace every sequence with those saved at `path`. If loading fails, nothing changes."""
        held = self._held
        settings = self._settings.cache_format()
        state = statefile.read(checks.path("path", path), self._weights, settings, "context")
        self._check_room(state.sequences)
        held.restore(state)

    def _check_room(self, sequences: list[list[int]]) -> None:
        if len(sequences) > self.n_seq:
            raise InvalidInputError(f"The saved state needs n_seq={len(sequences)} or more.")
        cells, longest = distinct_cells(sequences), max(map(len, sequences), default=0)
        if cells > self.n_ctx or longest > self._runner.max_length:
            raise ContextOverflowError(
                f"The saved state has {cells} tokens, and n_ctx is {self.n_ctx}. Raise n_ctx."
            )

    def _use(self, work: Callable[[], T], stream: object = None) -> T:
        """Run `work` with exclusive use of the context. An open stream passes itself as `stream`."""

        def run() -> T:
            current = self._stream
            if current and current[0] is not stream and current[1] != threading.get_ident():
                raise BusyError("Another thread is streaming from this Context. Close that stream.")
            self._held.recover()
            return work()

        return self._life.run(run, alone=True)

    def _append(self, parts: list[tuple[int, list[int], int]]) -> None:
        held = self._held
        work = sum(len(t) + len(held.tokens[seq]) - held.cached[seq] for seq, t, _ in parts)
        self._runner.stop.clear()
        self._life.check()  # comes second, because clearing the flag may undo close()'s signal
        try:
            if work <= _MAX_INLINE_TOKENS:
                held.append(parts)
            else:
                native.interruptible(lambda: held.append(parts), self._runner.stop.set)
        except Stopped:
            self._life.check()
            raise

    def _row(self, index: int) -> NDArray[np.float32]:
        held = self._held
        if held.logits_due:  # loaded from a file whose logits this context cannot use
            self._append([(0, [], 1)])
        rows = len(held.logits)
        if not rows:
            raise InvalidInputError("There are no logits. Decode a token that asks for them first.")
        row: NDArray[np.float32] = held.logits[checks.integer("index", index, -rows, rows - 1)]
        return row

    def _check_sampler(self, sampler: Sampler) -> Sampler:
        if not isinstance(sampler, Sampler):
            raise checks.wrong_type("sampler", sampler, "a Sampler from model.sampler(...)")
        sampler._life.check()
        if sampler._weights is not self._weights:
            raise InvalidInputError(
                "The sampler belongs to another model. Make one with this model's sampler()."
            )
        return sampler

    def _sample(self, sampler: Sampler, index: int) -> int:
        return sampler._life.run(lambda: sampler._chain.sample(self._row(index)), alone=True)

    def _generate(
        self, prompt: list[int], sampler: Sampler, limit: int, edits: int
    ) -> Generator[str, None, None]:
        held, decoder, me = self._held, utf8_decoder(), object()

        def advance(first: bool) -> bytes | None:
            """Run one step, and return the bytes that it adds, or None when generation ends."""
            nonlocal edits
            if held.edits != edits:
                raise BusyError(
                    "The Context was changed while this stream was open. Start a new stream."
                )
            self._stream = me, threading.get_ident()
            piece: bytes | None = b""
            if not first:
                token = self._next(sampler)
                piece = None if token is None else self._weights.vocab.piece(token)
            elif prompt or not held.continues_first:
                self._append([(0, prompt, 1)])
            edits = held.edits
            return piece

        try:
            for step in range(limit + 1):
                piece = self._use(functools.partial(advance, step == 0), me)
                if piece is None:
                    break
                if text := decoder.decode(piece):
                    yield text
        finally:
            if self._stream and self._stream[0] is me:
                self._stream = None
        if text := decoder.decode(b"", final=True):
            yield text

    def _next(self, sampler: Sampler) -> int | None:
        """Sample a token and append it, so that the context always holds what was yielded."""
        if len(self._held.tokens[0]) == self._runner.max_length:
            return None
        token = self._sample(sampler, -1)
        if self._weights.vocab.is_eog(token):
            return None
        try:
            self._append([(0, [token], 1)])
        except ContextOverflowError:  # other sequences fill the rest of the KV cache
            return None
        return token
