"""A job that belongs to a request."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llamabind.backend.media import Block
from llamabind.backend.runner import Sampled, SampleRequest
from llamabind.backend.vocab import Vocab
from llamabind.chat.reply.phases import Matcher
from llamabind.engine.cache.prefix_cache import Scope
from llamabind.engine.replies.reply import Reply, Status
from llamabind.engine.replies.results import Logprob
from llamabind.engine.scheduler import Job
from llamabind.tokens import position

Resample = Callable[[int, SampleRequest], Sampled]  # samples again from a row of the last step


class Outcome(NamedTuple):
    """What the worker does after a finished task has left its slot."""

    ending: dict[str, Any] | None = None  # the arguments of `Reply.finish`
    followers: Sequence["Task"] = ()  # tasks that continue the request
    generated: int = 0  # tokens that were added with the ending


class Task(Job):
    """A job that uses its logits. The worker runs its `sample_requests`, then calls `record`."""

    def __init__(
        self, tokens: list[int], first_logit: int, scope: Scope, reply: Reply, vocab: Vocab
    ) -> None:
        super().__init__(tokens, first_logit, scope)
        self.reply = reply
        self._vocab = vocab
        self.media: dict[int, Block] = {}  # by each block's first token
        self.generated = 0  # since the engine last looked
        self.counted = False  # whether its request is in the engine's statistics
        self.outcome: Outcome | None = None

    def attach(self, media: dict[int, Block]) -> None:
        self.media, index = media, 0
        while media and index < len(self.tokens):
            if block := media.get(self.tokens[index]):
                self.blocks[index] = index + block.length
                index += block.length
            else:
                index += 1

    def position(self, index: int) -> int:
        return position(self.tokens, index) if self.media else index

    @property
    def over(self) -> bool:
        return self.outcome is not None or self.reply.done

    @property
    def room(self) -> int:
        """How many more tokens it may write."""
        return 0

    @property
    def masking(self) -> Matcher | None:
        """The matcher whose mask its next sample needs."""
        return None

    def begin(self) -> None:
        """Called each time the task becomes active."""

    def pause(self) -> None:
        self.reply.move(Status.WAITING)

    def sample_requests(self, count: int) -> list[SampleRequest]:
        """One for each of its next `count` rows of logits."""
        raise NotImplementedError

    def record(self, sampled: list[Sampled], resample: Resample) -> None:
        raise NotImplementedError

    def logprob(self, sampled: Sampled) -> Logprob:
        """The public form of a sample that asked for log-probabilities."""
        assert sampled.logprob is not None
        piece = self._vocab.piece
        top = tuple(Logprob(token, piece(token, True), value) for token, value in sampled.top)
        return Logprob(sampled.token, piece(sampled.token, True), sampled.logprob, top)
