"""`Engine`: it puts a model, the preparing threads and the worker together."""

import dataclasses
import functools
from pathlib import Path
from typing import NamedTuple

from typing_extensions import Unpack

from llamabind import checks
from llamabind.backend.runner import Runner
from llamabind.backend.settings import MAX_SEQUENCES, KVType, RopeScaling, Settings
from llamabind.backend.weights import Kind, Weights
from llamabind.core.loading import Loaded, LoadOptions, load_for
from llamabind.core.model import Model
from llamabind.docstrings import also_takes
from llamabind.engine.dispatcher import Dispatcher, Facts
from llamabind.engine.frontend import Frontend
from llamabind.engine.generation import Generation
from llamabind.engine.prepare.preparer import Preparer
from llamabind.engine.prepare.threads import PreparingThreads
from llamabind.engine.reply import Reply, Status
from llamabind.engine.request.request import Request
from llamabind.engine.results import Stats
from llamabind.engine.schedule.cache import Slot
from llamabind.engine.speculation import setup as speculation
from llamabind.engine.tasks import persistence
from llamabind.engine.tasks.score import ScoreTask
from llamabind.engine.worker import Worker
from llamabind.errors import InvalidInputError
from llamabind.files.source import Source
from llamabind.runtime.lifetime import Lifetime

MAX_TEMPLATE_BYTES = 1 << 20


@also_takes(Model)
class Engine(Frontend):
    """Chat and generation, batched across callers. Make one, and call it from any thread or loop.

    Args:
        model_or_source: A `Model`, or the source of one, which the engine then loads and closes.
            With a source it takes `Model`'s keywords too.
        n_ctx: The pool of tokens that all requests and the prefix cache share. The default is the
            trained length up to 8,192, less if memory requires.
        max_parallel: Requests that run at once: 32, or 4 on sliding-window and recurrent models.
        max_queue: Requests that may wait beyond those; past it, `OverloadedError`. No limit by default.
        threads: CPU threads. The default is the physical cores that the process may use.
        kv_type: The cache's type: "f16", or a smaller one such as "q8_0".
        chat_template: Jinja source, in place of the model's.
        speculate: "ngram", "mtp", or the source of a smaller model, to guess several tokens a step.
        flash_attention: True, False, or None for llama.cpp's choice.
        rope_scaling: A `RopeScaling`, to run past the trained length.
    """

    def __init__(
        self,
        model_or_source: Model | Source,
        *,
        n_ctx: int | None = None,
        max_parallel: int | None = None,
        max_queue: int | None = None,
        threads: int | None = None,
        kv_type: KVType = "f16",
        chat_template: str | None = None,
        speculate: Source | None = None,
        flash_attention: bool | None = None,
        rope_scaling: RopeScaling | None = None,
        **load: Unpack[LoadOptions],
    ) -> None:
        settings = Settings(
            n_ctx, 1, threads, kv_type, flash_attention=flash_attention, rope_scaling=rope_scaling
        )
        if max_parallel is not None:
            max_parallel = checks.integer("max_parallel", max_parallel, 1, MAX_SEQUENCES)
        if max_queue is not None:
            max_queue = checks.integer("max_queue", max_queue)
        if speculate is not None:
            checks.path("speculate", speculate)
        if chat_template is not None:
            _check_template(chat_template)
        if speculate == "mtp" and not isinstance(model_or_source, Model):
            load.setdefault("mtp", True)
        setup = _Setup(
            settings, max_parallel, max_queue, chat_template, speculate, load.get("progress")
        )

        loaded = load_for("Engine", model_or_source, load)
        self._model, self._life = loaded.model, loaded.life
        self._dispatcher = self._life.build(lambda: LocalDispatcher(loaded, setup))

    @property
    def model(self) -> Model:
        """The model that it runs."""
        self._life.check()
        return self._model


class _Setup(NamedTuple):
    """An engine's checked options."""

    settings: Settings
    max_parallel: int | None
    max_queue: int | None
    chat_template: str | None
    speculate: Source | None
    progress: bool | None


class _Sequences(NamedTuple):
    """How an engine divides the pool's sequences. Those in neither group hold the prefix cache."""

    total: int
    parallel: int
    scratch: int  # for scoring the labels of `choices`


def _divide_sequences(weights: Weights, max_parallel: int | None) -> _Sequences:
    if weights.recurrent or weights.window > 0:  # each sequence has a state or a window of its own
        parallel = max_parallel or 4
        cached, scratch = 4, 1
    else:  # each costs only a row of logits
        parallel = max_parallel or 32
        cached = max(8, 32 - parallel)
        scratch = max(1, min(8, MAX_SEQUENCES - parallel - cached))
    return _Sequences(min(MAX_SEQUENCES, parallel + cached + scratch), parallel, scratch)


class LocalDispatcher(Dispatcher):
    """Sends requests through the preparing threads to the worker. It does not refer to its `Engine`,
    so those threads do not keep that alive."""

    def __init__(self, loaded: Loaded, setup: _Setup) -> None:
        life, weights = loaded.life, loaded.weights
        weights.require(Kind.GENERATOR)
        sequences = _divide_sequences(weights, setup.max_parallel)
        earlier = speculation.earlier_states(setup.speculate, weights)
        settings = dataclasses.replace(
            setup.settings, n_seq=sequences.total, earlier_states=earlier
        )
        runner = Runner.for_text(life, weights, settings)
        drafter = None
        if setup.speculate is not None:
            drafter = speculation.drafter(
                setup.speculate, life, loaded.model, runner, settings, setup.progress
            )
        name, adapters = weights.headers[0].path.name, list(weights.adapters.ids)
        facts = Facts(name, weights.vocab.size, runner.n_ctx, adapters, sequences.parallel)
        super().__init__(life, facts, setup.max_queue)

        self._settings, self._vocab = settings, weights.vocab
        self.preparer = Preparer(weights, setup.chat_template, runner.max_length)
        self.worker = Worker(life, runner, sequences.parallel, sequences.scratch, drafter)
        self.worker.start()
        # A preparation needs only the model, and `close` does not wait for a slow one.
        preparing = Lifetime("Engine", loaded.model_life)
        preparing.may_straggle = True
        life.on_close.append(lambda: preparing.close(wait=False))
        # Apart, so that no number of schemas or images holds up a plain request.
        self._plain = PreparingThreads(preparing, "prompts")
        self._heavy = PreparingThreads(preparing, "constraints")

    def _dispatch(self, request: Request, reply: Reply) -> None:
        if request.kind != "tokens":
            reply.worker = self.worker.thread
        heavy = request.options.constraint or request.options.tools or request.has_media
        threads = self._heavy if heavy else self._plain
        threads.put(functools.partial(self._prepare, request, reply), reply, request.origin)

    def _prepare(self, request: Request, reply: Reply) -> None:
        try:
            if not reply.done and (task := self.preparer.prepare(request, reply)):
                self.worker.submit(task)
        except BaseException as error:  # a panic in llguidance is no Exception
            reply.fail(error)

    def tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        return self.life.run(lambda: self._vocab.tokenize(text, add_special, parse_special))

    def stats(self) -> Stats:
        replies, worker = self._open.list(), self.worker
        active = sum(reply.status is Status.RUNNING for reply in replies)
        names = ("requests", "cache_hits", "prompt_tokens", "cached_tokens", "completion_tokens")
        totals = {name: worker.totals[name] for name in names}
        return Stats(
            len(replies) - active, active, **totals, tokens_per_second=worker.tokens_per_second
        )

    def save_cache(self, path: Path) -> None:
        worker = self.worker
        worker.call(lambda: persistence.save(worker.cache, worker.runner, self._settings, path))

    def load_cache(self, path: Path) -> None:
        worker = self.worker
        state, slots = persistence.read(worker.runner, self._settings, path)
        restore = functools.partial(persistence.restore, worker.cache, worker.runner, state)
        for slot in slots:
            if slot.tokens and not worker.call(functools.partial(restore, slot)):
                self._evaluate_again(slot)

    def _evaluate_again(self, saved: Slot) -> None:
        tokens, reply = persistence.computable(self.worker.runner, saved), Reply()
        if not tokens:
            return
        # Scoring a token that might follow leaves all of them in the cache.
        task = ScoreTask([*tokens, 0], len(tokens), saved.scope, reply, self._vocab)
        task.counted = True
        with Generation(self, self.life, reply) as generation:
            self._open.add(reply, limited=False)
            self.worker.submit(task)
            generation.result()


def _check_template(source: str) -> None:
    size = len(checks.c_string("chat_template", source))
    checks.integer("The size of chat_template in bytes", size, 1, MAX_TEMPLATE_BYTES)
    if "{{" not in source and "{%" not in source:
        raise InvalidInputError(
            f"chat_template must be Jinja source, not {checks.show(source)}. For a file, pass its text."
        )
