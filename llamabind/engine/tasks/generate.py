"""The task that generates text."""

import contextlib
from collections.abc import Callable
from typing import Any

from llamabind.backend.chain import Chain
from llamabind.backend.vocab import Vocab
from llamabind.capi import ffi
from llamabind.engine.reply import Reply
from llamabind.engine.request.options import Options
from llamabind.engine.results import Chunk, FinishReason, Logprob
from llamabind.engine.schedule.cache import Scope
from llamabind.engine.schedule.scheduler import Piece
from llamabind.engine.tasks.choices import Choice, Chooser
from llamabind.engine.tasks.parsers import Delta, Reader
from llamabind.engine.tasks.phases import Phase, Steering
from llamabind.engine.tasks.task import Draw, Outcome, Redraw, Task, reporting
from llamabind.errors import NativeError
from llamabind.text import StopFilter


class Writing(Task):
    """Generates text."""

    def __init__(
        self,
        tokens: list[int],
        scope: Scope,
        reply: Reply,
        vocab: Vocab,
        options: Options,
        *,
        limit: int,
        chain: Callable[[], Chain],
        steering: Steering,
        reader: Reader,
        chooser: Chooser | None,
    ) -> None:
        super().__init__(list(tokens), len(tokens) - 1, scope, reply, vocab)
        self._options, self._limit, self._make_chain = options, limit, chain
        self._steering, self._reader, self._chooser = steering, reader, chooser
        self._chain: Chain | None = None
        self._stops = StopFilter(options.stop)
        self._sent = len(tokens)
        self._logprobs: list[Logprob] = []
        self._calls: set[int] = set()

    @property
    def room(self) -> int:
        return self._limit - (len(self.tokens) - self.n_prompt)

    def begin(self) -> None:
        if self._chain is None:  # not before, so that queued requests stay small
            self._chain = self._make_chain()
            self._steering.begin(self._chain)
            self._chain.accept([token for token in self.tokens if token >= 0], grammars=False)
            with self.reply.lock:
                if not self.reply.done:
                    self.reply.hand_over = self._hand_over
            if self._limit and self._chooser:
                self._chooser.check_room(len(self.tokens))
            if self._limit:
                self._hurry()

    def draws(self, piece: Piece) -> list[Draw]:
        return [self._draw()] * piece.n_outputs

    def _draw(self) -> Draw:
        steering, report = self._steering, reporting(self._options.logprobs)
        assert self._chain
        if steering.forced:
            return {"token": steering.forced[0], **report}
        if steering.undecided or self._choosing or not self._limit:
            return {"token": -1, "n_top": -1}
        mask = steering.mask()
        return {
            "sampler": self._chain.raw,
            "mask": ffi.NULL if mask is None else mask,
            "grammar": steering.grammar,
            **report,
        }

    def record(self, draws: Any, redraw: Redraw) -> None:
        [draw], steering = draws, self._steering
        assert self._chain
        self.flowing = True
        if not self._limit:
            return self._finish("length")
        if steering.undecided:
            steering.decide(self.logprob(draw).token)
            draw = redraw(self._draw())
        if self._chooser and self._choosing:
            self.outcome = self._chooser.weigh(self, redraw, self._take)
            return None
        if draw.sampler:
            self._chain.check(draw.status)
        logprob = self.logprob(draw) if draw.n_top >= 0 or not draw.sampler else None
        if self._vocab.is_eog(draw.token):
            return self._end_of_text()
        if draw.n_top >= 0 and logprob:
            self._logprobs.append(logprob)
        if steering.forced:
            self._force()
        else:
            self._add(draw.token)
        return self._hurry()

    def _hurry(self) -> None:
        """Append forced tokens now, to evaluate in one step. Log-probabilities need a step each."""
        while self._steering.forced and self._options.logprobs is None and not self.over:
            self._force()
        if not self.over and self._steering.complete:
            self._finish("stop")

    @property
    def _choosing(self) -> bool:
        """Whether what comes next is one of some labels."""
        steering = self._steering
        return bool(self._chooser) and steering.phase is Phase.ANSWER and not steering.forced

    def _take(self, choice: Choice) -> Outcome:
        room = self.room
        tokens = [logprob.token for logprob in choice.logprobs[:room]]
        whole = len(choice.logprobs) <= room
        self.tokens += tokens
        if self._options.logprobs is not None:
            self._logprobs += choice.logprobs[:room]
        self._send(Delta(choice.label if whole else self._vocab.detokenize(tokens, False)))
        self._finish("stop" if whole else "length", choice_probs=choice.probabilities)
        if self.outcome is None:  # the request has stopped meanwhile
            return Outcome()
        return self.outcome._replace(generated=len(tokens))

    def _force(self) -> None:
        assert self._chain
        token = self._steering.forced.popleft()
        self._chain.accept([token], grammars=self._steering.grammar)
        self._add(token)

    def _add(self, token: int) -> None:
        eager = self.reply.streaming or bool(self._options.stop)
        with self.reply.lock:  # against `_hand_over`
            if self.reply.done:
                return
            self.need = len(self.tokens)
            self.tokens.append(token)
            self.generated += 1
            self._send(self._reader.feed(token, self._steering.phase, eager))
        self._steering.advance(token)
        if self._stops.found is not None or self._reader.ended or self._steering.complete:
            self._finish("stop")
        elif self.room <= 0:
            self._finish("length")

    def _send(self, delta: Delta, last: bool = False) -> None:
        text = self._stops.feed(delta.text) + (self._stops.flush() if last else "")
        self._calls.update(call.index for call in delta.calls)
        if text or delta.reasoning or delta.calls or (last and self._sent < len(self.tokens)):
            tokens = tuple(self.tokens[self._sent :])
            self.reply.add(Chunk(text, delta.reasoning, delta.calls, tokens, tuple(self._logprobs)))
            self._sent, self._logprobs = len(self.tokens), []

    def _end_of_text(self) -> None:
        steering = self._steering
        if steering.bound and steering.phase is Phase.REASONING:
            steering.end_reasoning()  # an answer is still owed
            self._hurry()
        else:
            self._finish("stop")

    def _finish(self, reason: FinishReason, **extras: Any) -> None:
        with self.reply.lock:
            if self.reply.done:
                return
            self._send_the_rest(whole=reason == "stop")
            self.reply.hand_over = None
        if self._stops.found is not None:
            reason = "stop"
        elif reason == "stop" and (self._calls or self._options.forced_tools):
            if not self._calls or len(self.reply.tool_calls()) < len(self._calls):
                raise NativeError("The model's tool call is not valid JSON. Try again.")
            reason = "tool_calls"
        self.outcome = Outcome({"finish_reason": reason, "stop": self._stops.found, **extras})

    def _send_the_rest(self, whole: bool) -> None:
        cut = self._stops.found is not None
        self._send(Delta() if cut else self._reader.finish(whole), last=True)

    def _hand_over(self) -> bool:
        """The request has stopped early. This runs on whichever thread stopped it."""
        with contextlib.suppress(NativeError):  # text that the format's parser refuses
            self._send_the_rest(whole=False)
        self._send(Delta(), last=True)
        return True
