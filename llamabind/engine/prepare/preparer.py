"""The slow part of a request, before the worker sees it: templates, tokens and constraints."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from llamabind.backend.chain import Chain
from llamabind.backend.prompt_limit import BoundedTokenizer, PromptOverLimitError
from llamabind.backend.runner import Runner
from llamabind.backend.stopping import StopFlag
from llamabind.backend.template import Format
from llamabind.chat import reasoning
from llamabind.chat.prompt.rendering import Chat, Prompt
from llamabind.chat.reply.answer_plan import AnswerPlan
from llamabind.engine.cache.prefix_cache import Scope
from llamabind.engine.prepare import model_settings, sampling
from llamabind.engine.prepare.answer import plan_answer, plan_text
from llamabind.engine.replies.reply import Reply
from llamabind.engine.replies.results import Chunk, TemplateInfo, Usage
from llamabind.engine.requests.options import Options
from llamabind.engine.requests.request import Request
from llamabind.engine.tasks.choices import Chooser
from llamabind.engine.tasks.generate import GenerateTask
from llamabind.engine.tasks.score import KnownScores, ScoreTask
from llamabind.engine.tasks.task import Task
from llamabind.errors import Error, InvalidInputError, PromptTooLongError

if TYPE_CHECKING:
    from llamabind.engine.prepare.constraints import Compiler

_LONGEST_CONTROL = 256  # characters in a control token


class Preparer:
    """Makes a task of each request, on several threads at once. They keep the model alive."""

    def __init__(
        self,
        runner: Runner,
        max_length: int,
        chat_template: str | None,
        max_image_tokens: int | None,
    ) -> None:
        """It reads only the runner's sizes. `max_length` is the most tokens that a request can hold."""
        weights = self._weights = runner.weights
        self._vocab, self._max_length = weights.vocab, max_length
        self._length_fix = "raise n_ctx"
        if max_length < runner.max_length and weights.rotary:
            self._length_fix = "set rope_scaling to go past the model's trained length"
        elif max_length < runner.n_ctx:
            self._length_fix = "use a model with a greater trained length"
        self._threads = runner.threads
        open_encoder = functools.partial(
            weights.projector.open, runner.threads, runner.n_ubatch, max_image_tokens
        )
        self._chat = Chat(weights, chat_template, open_encoder)
        self._known = KnownScores()  # only the worker uses it

    @functools.cached_property
    def _compiler(self) -> "Compiler":
        from llamabind.engine.prepare.constraints import Compiler

        return Compiler(self._weights, self._threads)

    def prepare(self, request: Request, reply: Reply) -> Task | None:
        """The request's task, or None if the reply needs no model."""
        request = model_settings.with_messages(request, self._weights.metadata)
        options, stop = request.options, StopFlag()
        reply.watch(stop.set)
        if request.parse_special is None:
            self._refuse_leading_control(request.prefix or request.prompt)
        try:
            prompt = self._prompt(request, stop)
            tokens, first = prompt.tokens, 1
            if request.prefix is not None:
                tokens, first = self._behind_prefix(request, tokens, stop)
            elif request.suffix is not None:
                tokens = self._around_the_middle(request, tokens, stop)
        except PromptOverLimitError:
            raise self._overflow(request) from None
        reply.usage = Usage(len(tokens), dropped_messages=prompt.dropped_messages)
        if request.kind == "tokens" or (request.kind == "score" and len(tokens) <= first):
            reply.add(Chunk(tokens=tuple(tokens)))
            reply.finish("stop")
            return None
        if not tokens:
            raise InvalidInputError("The prompt is empty. Give some text or tokens.")
        # The last token of a text to score is not followed by another.
        needed = len(tokens) if request.kind == "score" else len(tokens) + 1
        if needed > self._max_length:
            raise self._overflow(request, len(tokens))
        if request.kind == "score":
            scope, n_top = self._scope(options), options.logprobs or 0
            return ScoreTask(tokens, first, scope, reply, self._vocab, n_top, self._known)
        return self._generate_task(request, prompt._replace(tokens=tokens), reply, stop)

    def _refuse_leading_control(self, text: object) -> None:
        """Such a prompt probably came from a template, but it could be untrusted text, so we ask."""
        if not isinstance(text, str):
            return
        for token in self._vocab.tokenize(text[:_LONGEST_CONTROL], False, True)[:1]:
            name = self._vocab.piece(token, True).decode(errors="replace")
            if name and text.startswith(name) and not self._vocab.piece(token):
                raise InvalidInputError(
                    f"The prompt starts with the control token {name}. Set parse_special to true "
                    "to read control tokens as tokens, or to false to read them as plain text."
                )

    def _behind_prefix(
        self, request: Request, own: list[int], stop: StopFlag
    ) -> tuple[list[int], int]:
        """The prefix's tokens with the text's, and the index of the text's first."""
        prefix, text = request.prefix or [], request.prompt
        before = self._prompt(dataclasses.replace(request, prompt=prefix), stop).tokens
        if isinstance(text, str):
            own = own[len(self._vocab.start) :]
        if isinstance(prefix, str) and isinstance(text, str):
            # Tokenize them together, since some tokenizers put a space before a text that stands alone.
            whole = self._prompt(dataclasses.replace(request, prompt=prefix + text), stop).tokens
            if whole[: len(before)] == before and len(whole) > len(before):
                return whole, len(before)
        return before + own, len(before)

    def _around_the_middle(self, request: Request, before: list[int], stop: StopFlag) -> list[int]:
        after = self._prompt(dataclasses.replace(request, prompt=request.suffix or ""), stop).tokens
        start, (prefix, suffix, middle) = self._vocab.start, self._vocab.infill
        return [*start, prefix, *before[len(start) :], suffix, *after[len(start) :], middle]

    def _overflow(self, request: Request, tokens: int = 0) -> PromptTooLongError:
        """`tokens` is 0 where counting stopped at the limit."""
        size = f"has {tokens} tokens" if tokens else "is too long"
        fix = ""
        if request.kind == "chat" and request.options.overflow == "error":
            fix = ", or pass overflow='drop_oldest'"
        error = PromptTooLongError(
            f"The prompt {size}, and the context holds {self._max_length}, the answer included. "
            f"Shorten it or {self._length_fix}{fix}."
        )
        error.tokens, error.limit = tokens or self._max_length + 1, self._max_length
        return error

    def _prompt(self, request: Request, stop: StopFlag) -> Prompt:
        given: Any = request.prompt
        if isinstance(given, list) and not (given and isinstance(given[0], dict)):
            return Prompt(given)
        if isinstance(given, list):
            must_fit = request.kind != "tokens"
            return self._chat.prompt(
                given, request.options, self._max_length, must_fit=must_fit, stop=stop
            )
        tokens = BoundedTokenizer(self._vocab, self._max_length, stop).tokenize(
            given, bool(request.parse_special)
        )
        return Prompt(self._vocab.begin(tokens) if tokens else tokens)

    def _scope(self, options: Options) -> Scope:
        # The dispatcher has replaced each adapter's name by its key.
        adapter_set = tuple(options.adapter.items())
        if options.cache is False:
            return Scope(object(), adapter_set)
        name = "" if options.cache is True else options.cache
        # A `cache` name cannot hold a NUL, so no name can pass for a salted one.
        return Scope(f"{name}\0{options.cache_salt}" if options.cache_salt else name, adapter_set)

    def _plan(self, request: Request, prompt: Prompt, stop: StopFlag) -> AnswerPlan:
        options, form = request.options, prompt.format
        if form is None:
            return plan_text(options)
        messages: Any = request.prompt
        continues = messages[-1]["role"] == "assistant" and messages[-1]["content"]
        if continues and (options.constraint == "schema" or options.forced_tools):
            raise InvalidInputError(
                "A schema or a forced tool call cannot continue an assistant message. "
                "Remove the last message, or leave out the schema or tool_choice."
            )

        def with_schema() -> Format:
            self._compiler.matcher(options.schema, None)  # raises if the schema is invalid
            return self._chat.render(messages, options, stop, schema=options.schema)[1]

        thinking = reasoning.resolve(options, self._chat.template(stop))
        return plan_answer(form, prompt.plain_calls, options, thinking, self._vocab, with_schema)

    def describe_template(self, arguments: dict[str, Any], stop: StopFlag) -> TemplateInfo:
        """What the template does with an ordinary chat that has these `template_args`."""
        try:
            template = self._chat.template(stop)
        except Error:
            return TemplateInfo()

        def honours(thinking: bool | int) -> bool:
            chat = [{"role": "user", "content": "Hi"}]
            options = Options(thinking=thinking, template_args=arguments)
            try:
                form = self._chat.render(chat, options, stop)[1]
                self._plan(Request("chat", chat, options), Prompt([], form), stop)
            except Error:
                return False
            return True

        return TemplateInfo(template.source, template.variables, honours(True), honours(1))

    def _with_model_limits(self, options: Options, n_prompt: int) -> Options:
        """Fill in the length limits and stop strings that the request omits from the model's settings."""
        of_model = functools.partial(model_settings.keyword, self._weights.metadata)
        # The model's stop strings or minimum length could break the request's constraint.
        names = ["max_tokens"] if options.bindings else ["max_tokens", "min_tokens", "stop"]
        found = {name: of_model(name) for name in names if name not in options.given}
        if found.get("max_tokens", 0) is None and (total := of_model("max_length")):
            if n_prompt >= total:
                raise InvalidInputError(
                    f"The prompt has {n_prompt} tokens, and the model's generation settings have "
                    f"max_length={total}, the answer included. Set max_tokens to override that."
                )
            found["max_tokens"] = total - n_prompt
        if found.get("max_tokens") is not None:
            found["max_tokens"] = max(found["max_tokens"], options.min_tokens)
        return dataclasses.replace(options, **{k: v for k, v in found.items() if v is not None})

    def _generate_task(
        self, request: Request, prompt: Prompt, reply: Reply, stop: StopFlag
    ) -> GenerateTask:
        options, vocab = self._with_model_limits(request.options, len(prompt.tokens)), self._vocab
        plan = self._plan(request, prompt, stop)
        stop.check()
        matcher = chooser = None
        if plan.constrained and (options.schema is not None or options.regex):
            matcher = self._compiler.matcher(options.schema, options.regex)
        if options.choices:
            chain = Chain(self._weights, sampling.for_labels(options, self._weights))
            n_top = options.logprobs or 0
            chooser = Chooser(vocab, options.choices, chain, n_top, self._max_length)

        room = self._max_length - len(prompt.tokens)
        limit = room if options.max_tokens is None else min(room, options.max_tokens)
        picking = sampling.for_tokens(options, self._weights, self._max_length, limit)
        steps = [*plan.grammars, *picking]
        make_chain = functools.cache(functools.partial(Chain, self._weights, steps, stop))
        if plan.grammars or options.sampler:
            make_chain()  # here, since it is slow or can fail
        task = GenerateTask(
            prompt.tokens,
            self._scope(options),
            reply,
            vocab,
            options,
            limit=limit,
            plan=plan,
            make_chain=make_chain,
            matcher=matcher,
            chooser=chooser,
        )
        task.attach(dict(prompt.media))
        return task
