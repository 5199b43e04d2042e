"""A job that belongs to a request, and the simplest kind: scoring given tokens."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llamabind.backend.media import Block
from llamabind.backend.vocab import Vocab
from llamabind.capi import ffi, lib
from llamabind.engine.reply import Reply
from llamabind.engine.results import Chunk, Logprob
from llamabind.engine.schedule.cache import Scope
from llamabind.engine.schedule.scheduler import Job, Piece
from llamabind.errors import NativeError
from llamabind.tokens import position

Draw = dict[str, Any]  # the fields of an lb_draw
Redraw = Callable[[Draw], Any]


class Outcome(NamedTuple):
    """What is to happen once a task that has done its work is out of its slot."""

    ending: dict[str, Any] | None = None  # the arguments of `Reply.finish`
    followers: Sequence["Task"] = ()  # tasks that go on with the request
    generated: int = 0  # tokens that were added with the ending


class Task(Job):
    def __init__(
        self, tokens: list[int], need: int, scope: Scope, reply: Reply, vocab: Vocab
    ) -> None:
        super().__init__(tokens, need, scope)
        self.request = self.reply = reply
        self._vocab = vocab
        self.n_prompt = len(tokens)
        self.media: dict[int, Block] = {}
        self.generated = 0  # since the engine last looked
        self.counted = False  # whether its request is in the engine's statistics
        self.outcome: Outcome | None = None

    def attach(self, media: dict[int, Block]) -> None:
        self.media, index = media, 0
        while media and index < len(self.tokens):
            if block := media.get(self.tokens[index]):
                self.blocks[index] = index + block.length
            index = self.blocks.get(index, index + 1)

    def position(self, index: int) -> int:
        return position(self.tokens, index) if self.media else index

    @property
    def over(self) -> bool:
        return self.outcome is not None or self.reply.done

    @property
    def room(self) -> int:
        """How many more tokens it may write."""
        return 0

    def begin(self) -> None:
        """Called each time the task becomes active."""

    def draws(self, piece: Piece) -> list[Draw]:
        """One for each output of the piece, in order."""
        raise NotImplementedError

    def record(self, draws: Any, redraw: Redraw) -> None:
        raise NotImplementedError

    def logprob(self, draw: Any) -> Logprob:
        if draw.status != lib.LB_OK:
            raise NativeError("The model gave no usable logits; its weights may be damaged.")
        piece = self._vocab.piece
        best = [draw.top[i] for i in range(draw.n_top)]
        top = tuple(Logprob(b.token, piece(b.token, True), b.logprob) for b in best if b.token >= 0)
        return Logprob(draw.token, piece(draw.token, True), draw.logprob, top)


def reporting(n_top: int | None) -> Draw:
    return (
        {"n_top": n_top, "top": ffi.new("lb_logprob[]", n_top)}
        if n_top
        else {"n_top": -1 if n_top is None else 0}
    )


class Scoring(Task):
    """The log-probability of each token from index `first` on, a batch at a time."""

    def __init__(
        self,
        tokens: list[int],
        first: int,
        scope: Scope,
        reply: Reply,
        vocab: Vocab,
        n_top: int = 0,
    ) -> None:
        super().__init__(tokens[:-1], first - 1, scope, reply, vocab)
        self._targets, self._n_top = tokens, n_top
        self.logprobs: list[Logprob] = []

    def draws(self, piece: Piece) -> list[Draw]:
        targets = self._targets[self.need + 1 : self.need + 1 + piece.n_outputs]
        return [{"token": token, **reporting(self._n_top)} for token in targets]

    def record(self, draws: Any, redraw: Redraw) -> None:
        self.logprobs += map(self.logprob, draws)
        self.need += len(draws)
        if self.need == len(self.tokens):
            self.outcome = self._conclude()

    def _conclude(self) -> Outcome:
        self.reply.add(Chunk(logprobs=tuple(self.logprobs)))
        return Outcome({"finish_reason": "stop"})
