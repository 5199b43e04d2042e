"""The slow part of a request, before the worker sees it: templates, tokens and constraints."""

import functools
from typing import TYPE_CHECKING, Any

from llamabind import samplers
from llamabind.backend.chain import Chain, FormatGrammar
from llamabind.backend.fitting import Meter, OverfullError
from llamabind.backend.stopping import StopFlag
from llamabind.backend.template import Format
from llamabind.backend.vocab import Vocab
from llamabind.backend.weights import Weights
from llamabind.engine.prepare import sampling
from llamabind.engine.prepare.prompt import Chat, Prompt
from llamabind.engine.reply import Reply
from llamabind.engine.request.options import Options
from llamabind.engine.request.request import Request
from llamabind.engine.results import Chunk, Usage
from llamabind.engine.schedule.cache import Scope
from llamabind.engine.tasks.choices import Chooser
from llamabind.engine.tasks.generate import Writing
from llamabind.engine.tasks.parsers import FormatReader, PlainReader, Reader
from llamabind.engine.tasks.phases import Phase, Steering
from llamabind.engine.tasks.task import Scoring, Task
from llamabind.errors import ContextOverflowError, InvalidInputError, NativeError

if TYPE_CHECKING:
    from llamabind.engine.prepare.constraints import Compiler

# Text of more characters than this for each cell is refused without tokenizing it.
_CHARACTERS_PER_CELL = 1000


class Preparer:
    """Callers keep the model alive."""

    def __init__(self, weights: Weights, chat_template: str | None, max_length: int) -> None:
        self._weights, self._vocab, self._max_length = weights, weights.vocab, max_length
        self._chat = Chat(weights, chat_template)
        self._defaults = sampling.defaults(weights)

    @functools.cached_property
    def _compiler(self) -> "Compiler":
        from llamabind.engine.prepare.constraints import Compiler

        return Compiler(self._weights)

    def prepare(self, request: Request, reply: Reply) -> Task | None:
        """The request's task, or None if the reply needs no model."""
        options, stop = request.options, StopFlag()
        reply.watch(stop.set)
        try:
            prompt = self._prompt(request, stop)
        except OverfullError:
            raise self._overflow(f"over {self._max_length} tokens", request) from None
        tokens = prompt.tokens
        reply.usage = Usage(len(tokens), dropped_messages=prompt.dropped_messages)
        if request.kind == "tokens" or (request.kind == "score" and len(tokens) == 1):
            reply.add(Chunk(tokens=tuple(tokens)))
            reply.finish("stop")
            return None
        if not tokens:
            raise InvalidInputError("The prompt is empty. Give some text or tokens.")
        if len(tokens) + (request.kind != "score") > self._max_length:
            raise self._overflow(f"{len(tokens)} tokens", request)
        scope = Scope(
            "" if options.cache is True else options.cache or object(),
            self._weights.adapters.blend(options.adapter),
        )
        if request.kind == "score":
            return Scoring(tokens, 1, scope, reply, self._vocab)
        task = self._writing(request, prompt, scope, reply, stop)
        task.attach(dict(prompt.media))
        return task

    def _overflow(self, size: str, request: Request) -> ContextOverflowError:
        fix = ", or pass overflow='drop_oldest'" * (
            request.kind == "chat" and request.options.overflow == "error"
        )
        return ContextOverflowError(
            f"The prompt has {size}, and the context holds {self._max_length}, the answer included. "
            f"Shorten it or raise n_ctx{fix}."
        )

    def _prompt(self, request: Request, stop: StopFlag) -> Prompt:
        given: Any = request.prompt
        if isinstance(given, list) and not (given and isinstance(given[0], dict)):
            return Prompt(given)
        size = len(given) if isinstance(given, str) else sum(len(m["content"]) for m in given)
        if size > _CHARACTERS_PER_CELL * self._max_length and request.options.overflow == "error":
            raise self._overflow(f"{size} characters", request)
        if isinstance(given, list):
            must_fit = request.kind != "tokens"
            return self._chat.prompt(
                given, request.options, self._max_length, must_fit=must_fit, stop=stop
            )
        tokens = Meter(self._vocab, self._max_length, stop).tokenize(given, request.parse_special)
        return Prompt(self._vocab.begin(tokens) if tokens else tokens)

    def _writing(
        self, request: Request, prompt: Prompt, scope: Scope, reply: Reply, stop: StopFlag
    ) -> Writing:
        options, vocab = request.options, self._vocab
        steering = Steering(vocab)
        picking = sampling.picking(options, self._defaults)
        own_grammar = any(isinstance(step, samplers.Grammar) for step in picking)
        steering.bound = bool(options.constraint or own_grammar)
        grammar: list[samplers.Step] = (
            [samplers.Grammar(options.grammar)] if options.grammar else []
        )
        reader: Reader = PlainReader(vocab, special=steering.bound)
        if prompt.format:
            reader = self._follow_format(request, prompt.format, steering, grammar, stop)
        stop.check()
        if steering.bound and (options.schema is not None or options.regex):
            steering.matcher = self._compiler.matcher(options.schema, options.regex)
        reply.loose = options.schema is not None and not steering.matcher
        chooser = None
        if options.choices:
            labels = Chain(self._weights, picking)
            chooser = Chooser(
                vocab, options.choices, labels, options.logprobs or 0, self._max_length
            )

        steps = grammar + sampling.adjusting(options, vocab, self._defaults) + picking
        chain = functools.cache(functools.partial(Chain, self._weights, steps, stop))
        if grammar or options.sampler:
            chain()  # slow, or able to fail
        room = self._max_length - len(prompt.tokens)
        limit = room if options.max_tokens is None else min(room, options.max_tokens)
        parts: dict[str, Any] = {
            "chain": chain,
            "steering": steering,
            "reader": reader,
            "chooser": chooser,
        }
        return Writing(prompt.tokens, scope, reply, vocab, options, limit=limit, **parts)

    def _follow_format(
        self,
        request: Request,
        form: Format,
        steering: Steering,
        grammar: list[samplers.Step],
        stop: StopFlag,
    ) -> Reader:
        """Set up the reasoning and the tool grammar of a chat reply, and return its reader."""
        options, vocab = request.options, self._vocab
        messages: Any = request.prompt
        if (
            messages[-1]["role"] == "assistant"
            and messages[-1]["content"]
            and (options.constraint == "schema" or options.forced_tools)
        ):
            raise InvalidInputError(
                "A schema or a forced call starts an answer, so it cannot continue one."
            )
        thinking = _thinking_state(form)
        found = "answer"
        if (steering.bound or options.thinking) and (form.thinks or form.preserved):
            found = _probe(form, thinking, vocab)
        if thinking == "optional" and found.startswith(form.think_start):
            form.thinks, thinking, found = False, "unknown", "answer"  # its parser ignores the tags
        if steering.bound and found != "answer":
            if options.schema is None:
                raise InvalidInputError(
                    f"This model's format hides where the answer starts, so {options.constraint or 'a grammar'} "
                    "cannot bind it. Use schema=."
                )
            self._compiler.matcher(options.schema, None)  # refuses what is no valid schema
            form = self._chat.render(messages, options, stop, schema=options.schema)[1]
            if not form.grammar:
                raise InvalidInputError(
                    "This model's format cannot enforce a schema. Leave it out."
                )
            steering.bound = False
        plain = steering.bound or not (options.tools or form.thinks or form.preserved)

        if options.forced_tools and form.calls_grammar:
            grammar.append(FormatGrammar(form.calls_grammar))
            steering.bound = steering.grammar_of_calls = True
            steering.opening = steering.tag(form.opening)
        elif form.trigger_patterns or form.trigger_tokens:
            grammar.append(FormatGrammar(form.grammar, form.trigger_patterns, form.trigger_tokens))
            steering.grammar_of_calls = True
        elif form.grammar and not plain:
            grammar.append(FormatGrammar(form.grammar))
            steering.grammar_throughout, steering.opening = True, steering.tag(form.opening)
        _steer_reasoning(steering, form, thinking, options)
        if not plain:
            return FormatReader(vocab, form, one_call=not options.parallel_tool_calls)
        stops = () if steering.bound else form.stops
        return PlainReader(vocab, special=steering.bound, stops=stops, think_ends=form.think_ends)


def _thinking_state(form: Format) -> str:
    """Whether the prompt leaves reasoning "open", "closed", "optional" or "unknown" to us."""
    if not form.think_ends:
        return "unknown"
    end = max(form.opening.rfind(tag) for tag in form.think_ends)
    if form.opening.rfind(form.think_start) > end and (form.think_start or end < 0):
        return "open"
    return "closed" if end >= 0 else "optional"


def _probe(form: Format, thinking: str, vocab: Vocab) -> str:
    """The text that the parser finds in a reply which reasons if it can, and then says "answer"."""
    before = {"open": "r", "optional": form.think_start + "r"}.get(thinking, "")
    reply = (before + form.think_ends[0] if before else "") + "answer"
    try:
        reader = FormatReader(vocab, form)
        for token in vocab.tokenize(reply, False, True):
            reader.feed(token, Phase.ANSWER, eager=False)
        return reader.finish(True).text.strip()
    except NativeError:
        return ""


def _steer_reasoning(steering: Steering, form: Format, state: str, options: Options) -> None:
    wish = options.thinking
    if wish is None and options.forced_tools:
        wish = False
    if wish and (state == "closed" or (state == "unknown" and not (form.thinks and wish is True))):
        raise InvalidInputError(
            f"This chat template cannot honour thinking={wish}: it has no reasoning that can be "
            "switched on here. Leave thinking out, or see the template's own template_args."
        )
    if state == "open" or (state == "optional" and not (steering.bound and wish is False)):
        budget = None if wish is None or wish is True else int(wish)
        steering.reason(
            form.think_start,
            form.think_ends,
            is_open=state == "open",
            insist=bool(wish),
            budget=budget,
            gap=not options.forced_tools,
        )
