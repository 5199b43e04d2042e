"""The public methods that `Engine` and `IsolatedEngine` share. They run on the caller's thread."""

import dataclasses
import functools
import os
from collections.abc import AsyncIterable, Iterable, Mapping, Sequence, Sized
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload

from typing_extensions import TypeVar, Unpack

from llamabind import checks
from llamabind.backend.adapters import AdapterChoice
from llamabind.docstrings import also_takes
from llamabind.engine import tracing
from llamabind.engine.dispatcher import Dispatcher
from llamabind.engine.mapping import Results, Window
from llamabind.engine.replies.answer_check import checked_result
from llamabind.engine.replies.generation import Generation
from llamabind.engine.replies.results import Result, Stats, TemplateInfo
from llamabind.engine.requests.defaults import snapshot
from llamabind.engine.requests.keywords import (
    ChatKeywords,
    ChatOptions,
    GenerateKeywords,
    GenerateOptions,
)
from llamabind.engine.requests.request import Request
from llamabind.errors import Error
from llamabind.files.progress import bar_class
from llamabind.files.progress import check as check_progress
from llamabind.files.source import Source
from llamabind.keyword_hints import explained, with_hints
from llamabind.runtime.lifetime import Handle

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T", default=Any)
Schema: TypeAlias = "TypeForm[T] | Mapping[str, Any] | None"
Prefix: TypeAlias = str | Iterable[int] | None
Messages: TypeAlias = str | Sequence[Mapping[str, Any]]


@with_hints
class Frontend(Handle):
    """The base class of `Engine` and `IsolatedEngine`."""

    _dispatcher: Dispatcher
    _template: TemplateInfo | None = None

    def _describe(self) -> str:
        facts = self._dispatcher.facts
        return f"{facts.name}, n_ctx={facts.n_ctx}, max_parallel={facts.parallel}"

    @property
    def _open(self) -> Dispatcher:
        """The dispatcher, unless the engine is closed."""
        self._life.check()
        return self._dispatcher

    @property
    def n_ctx(self) -> int:
        """How many tokens all requests together can hold. Each is also limited to the trained length."""
        return self._open.facts.n_ctx

    @property
    def max_length(self) -> int:
        """The most tokens in one request, its answer included."""
        return self._open.facts.max_length

    @property
    def max_parallel(self) -> int:
        """How many requests run at once."""
        return self._open.facts.parallel

    @property
    def defaults(self) -> Mapping[str, Any]:
        """The keywords that apply to every request that does not set or contradict them."""
        return MappingProxyType(snapshot(self._open.defaults.keywords))

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names of the LoRA adapters that a request can use now."""
        return tuple(self._open.facts.adapters)

    @property
    def template(self) -> TemplateInfo:
        """The chat template, and whether it can reason. The first use compiles it."""
        dispatcher = self._open
        if self._template is None:
            arguments = checks.plain("template_args", self.defaults.get("template_args", {}))
            self._template = TemplateInfo(*dispatcher.call("describe_template", arguments))
        return self._template

    def tokenize(
        self, text: str, *, add_special: bool = True, parse_special: bool = False
    ) -> list[int]:
        """The token ids of `text`.

        Args:
            add_special: Add BOS or EOS if the model's tokenizer asks for them.
            parse_special: Whether the text of a control token becomes that token.
        """
        dispatcher, text = self._open, checks.utf8("text", text).decode()
        checks.flag("add_special", add_special)
        checks.flag("parse_special", parse_special)
        return list(dispatcher.call("tokenize", text, add_special, parse_special))

    def detokenize(self, tokens: Iterable[int]) -> str:
        """The text of `tokens`, with control tokens written out."""
        tokens = checks.tokens(tokens, self._open.facts.n_vocab)
        return str(self._open.call("detokenize", tokens))

    @also_takes(GenerateOptions)
    @explained(GenerateOptions)
    def generate(
        self,
        prompt: str | Iterable[int],
        *,
        schema: "Schema[T]" = None,
        parse_special: bool | None = None,
        suffix: str | None = None,
        **options: Unpack[GenerateKeywords],
    ) -> Generation[T]:
        """Continue a text with no chat template. Returns a `Generation` that has already started.

        Args:
            prompt: The prompt, as text or as token ids.
            parse_special: Whether the text of a control token becomes that token. By default it
                stays text, but a prompt that starts with one raises an error that asks you to choose.
            suffix: The text after the gap, for a code model that supports fill-in-the-middle.
        """
        keywords = {**options, "schema": schema}
        request = self._dispatcher.generate_request(prompt, keywords, parse_special, suffix)
        # A server may use one slow constraint for many prompts, so those share an origin.
        name = request.options.constraint or ""
        return self._start(request, prompt if keywords.get(name) is None else keywords[name])

    @also_takes(GenerateOptions)
    @explained(GenerateOptions)
    def prompt_logprobs(
        self,
        prompt: str | Iterable[int],
        *,
        parse_special: bool | None = None,
        suffix: str | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Generation:
        """Score a prompt. Its result has the prompt's `tokens`, and `logprobs` for all but the first.

        It takes the arguments of `generate`. It generates nothing, so the sampling keywords have no effect.

        Args:
            prompt: As for `generate`.
            parse_special: As for `generate`.
            suffix: As for `generate`.
        """
        request = self._dispatcher.generate_request(prompt, options, parse_special, suffix)
        return self._start(dataclasses.replace(request, kind="score", parse=None), prompt)

    @also_takes(ChatOptions)
    @explained(ChatOptions)
    def chat(
        self, messages: Messages, *, schema: "Schema[T]" = None, **options: Unpack[ChatKeywords]
    ) -> Generation[T]:
        """Answer a conversation. Returns a `Generation` that has already started.

        Args:
            messages: A user's text, or a list of OpenAI's message dictionaries. A last
                assistant message is continued.
        """
        keywords = {**options, "schema": schema}
        request = self._dispatcher.chat_request(messages, keywords)
        return self._start(request, messages, *map(keywords.get, request.options.bindings))

    @overload
    def map(
        self,
        inputs: Iterable[Messages] | AsyncIterable[Messages],
        *,
        schema: "Schema[T]" = None,
        return_errors: Literal[False] = False,
        progress: bool | None = False,
        **options: Unpack[ChatKeywords],
    ) -> Results[Result[T]]: ...

    @overload
    def map(
        self,
        inputs: Iterable[Messages] | AsyncIterable[Messages],
        *,
        schema: "Schema[T]" = None,
        return_errors: bool,
        progress: bool | None = False,
        **options: Unpack[ChatKeywords],
    ) -> Results[Result[T] | Error]: ...

    @also_takes(ChatOptions)
    @explained(ChatOptions)
    def map(
        self,
        inputs: Iterable[Messages] | AsyncIterable[Messages],
        *,
        return_errors: bool = False,
        progress: bool | None = False,
        **options: Unpack[ChatOptions],
    ) -> Results[Any]:
        """Chat on each input, many at a time. Iterate it, with `for` or `async for`, for the results in order.

        An error, Ctrl-C or leaving the loop cancels the rest.

        Args:
            inputs: Any iterable of what `chat` takes. It is read only a little ahead, so it may be endless.
                With `async for`, it may be an asynchronous iterable.
            return_errors: If True, a failed input yields its error and the others continue.
            progress: Whether to show a bar. None shows one on a terminal.
        """
        self._dispatcher.life.check()
        # A table would iterate over its columns' names, and an array of no dimensions not at all.
        is_column = not hasattr(inputs, "columns") and getattr(inputs, "ndim", 1) > 0
        if (
            not is_column
            or isinstance(inputs, str | bytes | Mapping)
            or not isinstance(inputs, Iterable | AsyncIterable)
        ):
            expected = "an iterable of prompts, such as a list or one column"
            raise checks.wrong_type("inputs", inputs, expected)
        keywords = snapshot(options)
        if "priority" not in self.defaults:
            keywords.setdefault("priority", 1)
        # A wrong option raises now, and not for each input.
        self._dispatcher.chat_request("?", keywords)
        total = len(inputs) if isinstance(inputs, Sized) else None
        bar = functools.partial(bar_class(check_progress(progress)), total=total, unit="input")
        limit = max(1, self.max_parallel - 1)  # one slot is left for other callers
        window = Window(inputs, lambda item: self.chat(item, **keywords), limit)
        return Results(window, checks.flag("return_errors", return_errors), bar)

    @also_takes(ChatOptions)
    @explained(ChatOptions)
    def chat_tokens(self, messages: Messages, **options: Unpack[ChatOptions]) -> list[int]:
        """The prompt that `chat` would evaluate for the same arguments.

        Args:
            messages: As for `chat`.
        """
        request = dataclasses.replace(
            self._dispatcher.chat_request(messages, options), kind="tokens"
        )
        return list(self._start(request).result().tokens)

    @overload
    def score(
        self,
        text_or_tokens: str | Iterable[int],
        *,
        prefix: Prefix = None,
        adapter: AdapterChoice = None,
        parse_special: bool | None = None,
    ) -> list[float]: ...

    @overload
    def score(
        self,
        text_or_tokens: list[str],
        *,
        prefix: Prefix = None,
        adapter: AdapterChoice = None,
        parse_special: bool | None = None,
    ) -> list[list[float]]: ...

    def score(
        self,
        text_or_tokens: str | Iterable[int] | list[str],
        *,
        prefix: Prefix = None,
        adapter: AdapterChoice = None,
        parse_special: bool | None = None,
    ) -> list[float] | list[list[float]]:
        """The log-probability of each token after the first, or of each token after a prefix.

        Args:
            text_or_tokens: Text, which gets BOS if the model uses one, or token ids. A list of texts
                is scored in one batch, and gives a list for each.
            prefix: Text or token ids that come before it. They are cached, and not scored.
            adapter: The name of one of the model's LoRA adapters, or a dict of name to scale.
            parse_special: As for `generate`.
        """
        given: Any = text_or_tokens
        is_batch = isinstance(given, list | tuple) and given and isinstance(given[0], str)
        texts = given if is_batch else [given]
        if prefix is not None and not isinstance(prefix, str):
            prefix = checks.items("prefix", prefix, "token ids, or a str")
        check = self._dispatcher.check_prompt
        shared = self._dispatcher.generate_request("?", {"adapter": adapter}, parse_special)
        shared.kind, shared.prefix, shared.parse = "score", check(prefix) if prefix else None, None
        requests = [dataclasses.replace(shared, prompt=check(text)) for text in texts]
        # The texts are there to be compared, so all must get the same adapter.
        run = self._open.with_adapters_locked if adapter and is_batch else self._open.finish_first
        scores = run(lambda: self._score_all(requests))
        return scores if is_batch else scores[0]

    def _score_all(self, requests: list[Request]) -> list[list[float]]:
        scores = []
        size = self.max_parallel  # more at once could overfill the queue
        for at in range(0, len(requests), size):
            running = [self._start(request) for request in requests[at : at + size]]
            scores += [[entry.logprob for entry in each.result().logprobs] for each in running]
        return scores

    def stats(self) -> Stats:
        """The current load and the totals so far. An `IsolatedEngine`'s totals restart with its child."""
        stats: Stats = self._open.call("stats")
        return stats

    def save_cache(self, path: str | os.PathLike[str]) -> None:
        """Write the prefix cache to the file `path`, atomically. Requests pause meanwhile."""
        dispatcher, path = self._open, checks.path("path", path)
        dispatcher.finish_first(lambda: dispatcher.call("save_cache", path))

    def load_cache(self, path: str | os.PathLike[str]) -> None:
        """Add the cache saved at `path`. If it does not all fit, the most recently used part stays."""
        dispatcher, path = self._open, checks.path("path", path)
        dispatcher.finish_first(lambda: dispatcher.call("load_cache", path))

    def load_adapter(self, name: str, source: Source) -> None:
        """Add a LoRA adapter, or replace the one of that name. If it fails to load, nothing changes.

        Unfinished requests keep the adapter that they started with.

        Args:
            name: What requests pass as `adapter`.
            source: As in `Model`'s `adapters`.
        """
        dispatcher = self._open
        checks.c_string("An adapter's name", name)
        if os.path.exists(local := checks.path("source", source)):
            source = local  # a child process may have another working directory
        dispatcher.refuse_to_wait()
        path: Path = dispatcher.finish_first(lambda: dispatcher.call("find_adapter", name, source))
        dispatcher.with_adapters_locked(lambda: dispatcher.set_adapter(name, path))

    def unload_adapter(self, name: str) -> None:
        """Remove the LoRA adapter called `name`. Its memory is freed when its last request ends."""
        dispatcher = self._open
        checks.c_string("An adapter's name", name)
        dispatcher.with_adapters_locked(lambda: dispatcher.unload_adapter(name))

    def close(self, *, drain: bool = False) -> None:
        """Stop the open requests, which raise `ClosedError`, and free the engine.

        Args:
            drain: Refuse new requests, and wait for the open ones to finish first. Ctrl-C or a
                plain `close()` from another thread still stops them.
        """
        if checks.flag("drain", drain) and not self._life.inherited:
            self._dispatcher.drain()
        else:
            self._life.close()

    def _start(self, request: Request, *sources: object) -> Generation:
        """Requests made from identical `sources`, such as a server's `n` answers, share an origin."""
        dispatcher, sources = self._dispatcher, sources or (object(),)
        request.origin = hash(tuple(id(source) for source in sources))
        reply = dispatcher.reply_class(request.options.seed, request.options.timeout)
        reply.echoes = request.kind == "score"
        reply.watch(lambda: sources)  # while they live, no other object has their ids
        last_check = functools.partial(checked_result, request.options, request.parse)
        options = request.options
        validates = bool(request.parse or options.tools or (options.regex and options.stop))
        generation = Generation(self, dispatcher.life, reply, last_check, validates=validates)
        if dispatcher.tracer:
            tracing.follow(dispatcher.tracer, dispatcher.facts.name, request, reply)
        dispatcher.submit(request, reply)
        return generation
