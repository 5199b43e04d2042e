"""The calls that start a request, and the count of those that have not ended."""

import functools
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from typing_extensions import Unpack

from llamabind import checks
from llamabind.backend.adapters import AdapterChoice
from llamabind.engine.generation import Generation
from llamabind.engine.reply import Reply
from llamabind.engine.request import messages as message_checks
from llamabind.engine.request import schemas
from llamabind.engine.request.options import ChatOptions, GenerateOptions, Options
from llamabind.engine.request.options import check as check_options
from llamabind.engine.request.request import Request
from llamabind.engine.request.verification import conclude
from llamabind.errors import ClosedError, InvalidInputError, OverloadedError
from llamabind.runtime.lifetime import Handle, Lifetime

Messages: TypeAlias = str | Sequence[Mapping[str, Any]]


class OpenReplies:
    """The requests that are not done, for counting them and for failing them at `close`."""

    def __init__(self, life: Lifetime, capacity: int | None) -> None:
        self._life, self._capacity = life, capacity
        self._replies: set[Reply] = set()
        self._lock = threading.RLock()
        life.on_close.append(self._close)

    def list(self) -> list[Reply]:
        return [reply for reply in self._replies.copy() if not reply.done]

    def add(self, reply: Reply, *, limited: bool = True) -> None:
        with self._lock:
            self._life.check()
            if limited and self._capacity is not None and len(self._replies) >= self._capacity:
                for other in self.list():
                    other.expire(time.monotonic())
                if (count := len(self.list())) >= self._capacity:
                    raise OverloadedError(
                        f"The engine has {count} requests, which fills its queue. "
                        "Try again later, or raise max_queue."
                    )
            self._replies.add(reply)
        reply.watch(functools.partial(self._replies.discard, reply))

    def _close(self) -> None:
        with self._lock:
            replies = self.list()
        for reply in replies:
            reply.fail(ClosedError("The engine was closed before this generation ended."))


class Frontend(Handle):
    _n_vocab: int
    _n_ctx: int
    _adapters: list[str]
    _open: OpenReplies

    def _submit(self, request: Request, reply: Reply) -> None:
        raise NotImplementedError

    @property
    def n_ctx(self) -> int:
        """How many tokens all requests together, and so any one, can hold."""
        self._life.check()
        return self._n_ctx

    def generate(
        self,
        text_or_tokens: str | Iterable[int],
        *,
        parse_special: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> Generation:
        """Continue a text, or token ids, with no chat template."""
        return self._start(self._generate_request(text_or_tokens, parse_special, **options))

    def chat(self, text_or_messages: Messages, **options: Unpack[ChatOptions]) -> Generation:
        """Answer a user's text, or a list of messages. A last assistant message is continued."""
        return self._start(self._chat_request(text_or_messages, **options))

    def chat_tokens(self, messages: Messages, **options: Unpack[ChatOptions]) -> list[int]:
        """The prompt that `chat` would evaluate for the same arguments."""
        checked = self._check(options, ChatOptions)
        return list(
            self._start(Request("tokens", message_checks.check(messages), checked)).result().tokens
        )

    def score(
        self, text_or_tokens: str | Iterable[int], *, adapter: AdapterChoice = None
    ) -> list[float]:
        """The log-probability of each token after the first. Text gets BOS if the model wants one."""
        checked = self._check({"adapter": adapter}, GenerateOptions)
        result = self._start(Request("score", self._prompt(text_or_tokens), checked)).result()
        return [logprob.logprob for logprob in result.logprobs]

    def _generate_request(
        self,
        text_or_tokens: str | Iterable[int],
        parse_special: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> Request:
        checked = self._check(options, GenerateOptions)
        return Request(
            "generate",
            self._prompt(text_or_tokens),
            checked,
            checks.flag("parse_special", parse_special),
            parse=schemas.parser(options.get("schema")),
        )

    def _chat_request(self, messages: Messages, **options: Unpack[ChatOptions]) -> Request:
        checked = self._check(options, ChatOptions)
        parse = schemas.parser(options.get("schema"))
        return Request("chat", message_checks.check(messages), checked, parse=parse)

    def _check(self, options: Mapping[str, Any], allowed: Any) -> Options:
        self._life.check()
        return check_options(options, allowed, self._n_vocab, self._adapters)

    def _prompt(self, prompt: str | Iterable[int]) -> str | list[int]:
        checked: str | list[int]
        if isinstance(prompt, str):
            checked = checks.utf8("The prompt", prompt).decode()
        else:
            checked = checks.tokens(prompt, self._n_vocab)
        if not checked:
            raise InvalidInputError("The prompt is empty. Give some text or tokens.")
        return checked

    def _start(self, request: Request) -> Generation:
        reply = Reply(request.options.seed, request.options.timeout)
        last_check = functools.partial(conclude, request.options, request.parse)
        generation = Generation(self, reply, last_check)
        try:
            self._open.add(reply, limited=request.kind != "tokens")
            self._submit(request, reply)
        except BaseException:
            reply.cancel()
            raise
        return generation
