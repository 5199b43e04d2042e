"""The task that generates text: it samples each token, tracks its phase and parses it."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

from llamabind.backend.chain import Chain
from llamabind.backend.runner import Sampled, SampleRequest
from llamabind.backend.vocab import Vocab
from llamabind.chat.reply.answer_plan import AnswerPlan
from llamabind.chat.reply.phases import Matcher, Phase, Phases
from llamabind.chat.reply.reply_parsers import Delta, parser_for
from llamabind.engine.cache.prefix_cache import Scope
from llamabind.engine.replies.reply import Reply
from llamabind.engine.replies.results import Chunk, FinishReason, Logprob
from llamabind.engine.requests.options import Options
from llamabind.engine.tasks.choices import Choice, Chooser
from llamabind.engine.tasks.task import Outcome, Resample, Task
from llamabind.errors import MalformedAnswerError
from llamabind.text import StopFilter


class GenerateTask(Task):
    """Generates up to `limit` tokens after a prompt, and adds them to its reply as chunks."""

    _chain: Chain
    _phases: Phases

    def __init__(
        self,
        prompt: list[int],
        scope: Scope,
        reply: Reply,
        vocab: Vocab,
        options: Options,
        *,
        limit: int,
        plan: AnswerPlan,
        make_chain: Callable[[], Chain],
        matcher: Matcher | None,
        chooser: Chooser | None,
    ) -> None:
        super().__init__(list(prompt), len(prompt) - 1, scope, reply, vocab)
        self._options, self._limit, self._plan = options, limit, plan
        self._make_chain, self._matcher, self._chooser = make_chain, matcher, chooser
        self._parser = parser_for(plan, vocab, options)
        self._stops = StopFilter(options.stop)
        self._begun = False
        self._prompt_length = self._n_sent = len(prompt)  # later tokens are in no chunk yet
        self._logprobs: list[Logprob] = []  # of those tokens
        self._calls: set[int] = set()  # the index of each tool call that has begun

    @property
    def room(self) -> int:
        return self._limit - (len(self.tokens) - self._prompt_length)

    @property
    def masking(self) -> Matcher | None:
        return self._phases.masking

    def begin(self) -> None:
        if self._begun:
            return
        self._begun = True
        self._chain = self._make_chain()  # not before, so that queued requests stay small
        self._phases = Phases(self._plan, self._vocab, self._chain, self._matcher)
        self._chain.accept_prompt([token for token in self.tokens if token >= 0])
        with self.reply.lock:
            if not self.reply.done:
                self.reply.flush = self._flush
        if self._limit:
            if self._chooser:
                self._chooser.check_room(len(self.tokens))
            self._append_forced()

    def sample_requests(self, count: int) -> list[SampleRequest]:
        return [self._sample_request()]  # only its last token needs logits

    def _sample_request(self) -> SampleRequest:
        phases, n_top = self._phases, self._options.logprobs
        if phases.forced:
            return SampleRequest.given(phases.forced[0], n_top)
        if phases.undecided or self._choosing or not self._limit:
            return SampleRequest.likeliest()
        mask = phases.mask()
        if self._limit - self.room < self._options.min_tokens:  # never set with a constraint
            mask = self._without_endings
        return SampleRequest.sampled(self._chain, mask, phases.grammar_applies, n_top)

    @functools.cached_property
    def _without_endings(self) -> bytes:
        mask = bytearray(b"\xff" * (self._vocab.size // 8 + 4))
        for token in self._vocab.endings:
            mask[token // 8] &= ~(1 << token % 8)
        return bytes(mask)

    def record(self, sampled: list[Sampled], resample: Resample) -> None:
        [latest] = sampled
        if not self.decoding and not self._choosing:
            self.reply.first_token_at = time.monotonic()
        self.decoding = True
        if not self._limit:
            self._finish("length")
            return
        if self._phases.undecided:
            self._phases.decide(latest.token)
            latest = resample(latest.row, self._sample_request())
        if self._chooser and self._choosing:
            from_row = functools.partial(resample, latest.row)
            self.outcome = self._chooser.weigh(self, from_row, self._take_choice)
        elif self._vocab.is_eog(latest.token):
            self._end_of_text()
        else:
            if latest.logprob is not None:
                self._logprobs.append(self.logprob(latest))
            self._append(self._next_forced() if self._phases.forced else latest.token)
            self._append_forced()

    def _append(self, token: int) -> None:
        eager = self.reply.streaming or bool(self._options.stop)
        with self.reply.lock:  # against `_flush`
            if self.reply.done:
                return
            place = self._phases.advance(token)
            if place.phase is Phase.REASONING:
                usage = self.reply.usage
                count = usage.reasoning_tokens + 1
                self.reply.usage = dataclasses.replace(usage, reasoning_tokens=count)
            self.first_logit = len(self.tokens)
            self.tokens.append(token)
            self.generated += 1
            self._send(self._parser.feed(token, place, eager))
        self._phases.look_ahead()
        if self._stops.found is not None or self._parser.ended or self._phases.complete:
            self._finish("stop")
        elif self.room <= 0:
            self._finish("length")

    def _append_forced(self) -> None:
        """Append forced tokens now, to evaluate in one step. Log-probabilities need a step each."""
        while self._phases.forced and self._options.logprobs is None and not self.over:
            self._append(self._next_forced())
        if not self.over and self._phases.complete:
            self._finish("stop")

    def _next_forced(self) -> int:
        token = self._phases.forced.popleft()
        self._chain.accept([token], grammars=self._phases.grammar_applies)
        return token

    def _send(self, delta: Delta, last: bool = False) -> None:
        """Add a chunk, if there is anything to show. The `last` chunk takes all that is left."""
        text = self._stops.feed(delta.text)
        if last:
            text += self._stops.flush()
        self._calls.update(call.index for call in delta.calls)
        tokens = tuple(self.tokens[self._n_sent :])
        if text or delta.reasoning or delta.calls or (last and tokens):
            self.reply.add(Chunk(text, delta.reasoning, delta.calls, tokens, tuple(self._logprobs)))
            self._n_sent, self._logprobs = len(self.tokens), []

    @property
    def _choosing(self) -> bool:
        """Whether what comes next is one of some labels."""
        phases = self._phases
        return bool(self._chooser) and phases.phase is Phase.ANSWER and not phases.forced

    def _take_choice(self, choice: Choice) -> Outcome:
        kept = choice.logprobs[: self.room]
        tokens, whole = [logprob.token for logprob in kept], len(kept) == len(choice.logprobs)
        with self.reply.lock:
            if self.reply.done:
                return Outcome()
            self.tokens += tokens
            if self._options.logprobs is not None:
                self._logprobs += kept
            self._send(Delta(choice.label if whole else self._vocab.detokenize(tokens, False)))
            self._finish("stop" if whole else "length", choice_probs=choice.probabilities)
        assert self.outcome
        return self.outcome._replace(generated=len(tokens))

    def _end_of_text(self) -> None:
        if self._phases.answer_is_owed:
            self._phases.end_reasoning()
            self._append_forced()
        else:
            self._finish("stop")

    def _finish(self, reason: FinishReason, **extras: Any) -> None:
        with self.reply.lock:
            if self.reply.done:
                return
            self._send_the_rest(whole=reason == "stop")
            self.reply.flush = None
        if self._stops.found is not None:
            reason = "stop"
        elif reason == "stop" and (self._calls or self._options.forced_tools):
            if not self._calls or len(self.reply.tool_calls()) < len(self._calls):
                raise MalformedAnswerError("The model's tool call is not valid JSON. Try again.")
            reason = "tool_calls"
        self.outcome = Outcome({"finish_reason": reason, "stop": self._stops.found, **extras})

    def _send_the_rest(self, whole: bool) -> None:
        rest = Delta()  # what follows a stop string is left out
        if self._stops.found is None:
            rest = self._parser.finish(whole, self._phases.held_reasoning())
        self._send(rest, last=True)

    def _flush(self) -> bool:
        """Send the buffered output of a request that stopped early, on the thread that stopped it."""
        with contextlib.suppress(MalformedAnswerError):  # text that the format's parser refuses
            self._send_the_rest(whole=False)
        self._send(Delta(), last=True)
        return True
