"""`Engine`."""

import dataclasses
import functools
import os

from typing_extensions import Unpack

from llamabind import checks
from llamabind.backend.runner import Runner
from llamabind.backend.settings import MAX_SEQUENCES, KVType, RopeScaling, Settings
from llamabind.core.loading import LoadOptions, model_for
from llamabind.core.model import Model
from llamabind.engine import persistence
from llamabind.engine.frontend import Frontend, OpenReplies
from llamabind.engine.generation import Generation
from llamabind.engine.prepare.preparer import Preparer
from llamabind.engine.prepare.threads import Preparers
from llamabind.engine.reply import Reply, Status
from llamabind.engine.request.request import Request
from llamabind.engine.results import Stats
from llamabind.engine.speculation import setup as speculation
from llamabind.engine.tasks.task import Scoring
from llamabind.engine.worker import Worker
from llamabind.errors import InvalidInputError
from llamabind.files.source import Source
from llamabind.runtime.lifetime import Lifetime

MAX_TEMPLATE_BYTES = 1 << 20


class Engine(Frontend):
    """Chat and generation, batched across callers. Make one, and call it from any thread or loop.

    Given a source, it loads the model and closes it too. docs/engine.md explains the options.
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
        self._model, owned = model_for(model_or_source, load)
        self._life = Lifetime("Engine", self._model._life, owns_parent=owned)

        def build() -> None:
            weights = self._model._weights
            weights.require("a text generator")
            # A sequence costs nothing by itself, unless it has a recurrent state or a window.
            costly = weights.recurrent or weights.window > 0
            parallel = max_parallel or (4 if costly else 32)
            # The rest keep finished prompts. Each takes a row of logits in RAM.
            n_seq = parallel + (4 if costly else max(8, 32 - parallel))
            n_scratch = 1 if costly else max(1, min(8, MAX_SEQUENCES - n_seq))
            n_seq = min(MAX_SEQUENCES, n_seq + n_scratch)
            earlier = speculation.earlier_states(speculate, weights)
            self._settings = dataclasses.replace(settings, n_seq=n_seq, earlier_states=earlier)
            runner = Runner(self._life, weights, weights.plan(self._settings))
            self._n_vocab, self._n_ctx = weights.vocab.size, runner.n_ctx
            self._parallel = parallel
            self._adapters = list(weights.adapters.ids)
            self._open = OpenReplies(
                self._life, None if max_queue is None else parallel + max_queue
            )
            self._preparer = Preparer(weights, chat_template, runner.max_length)
            drafter = None
            if speculate is not None:
                drafter = speculation.drafter(
                    speculate, self._life, self._model, runner, self._settings, load.get("progress")
                )
            self._worker = Worker(self._life, runner, parallel, n_scratch, drafter)
            # A preparation needs only the model, and `close` does not wait for a slow one.
            preparing = Lifetime("Engine", self._model._life)
            preparing.may_straggle = True
            self._life.on_close.append(lambda: preparing.close(wait=False))
            # Apart, so that no number of schemas or images holds up a plain request.
            self._plain = Preparers(preparing, "prompts")
            self._heavy = Preparers(preparing, "constraints")

        self._life.build(build)

    @property
    def model(self) -> Model:
        self._life.check()
        return self._model

    def stats(self) -> Stats:
        self._life.check()
        replies, worker = self._open.list(), self._worker
        active = sum(reply.status is Status.RUNNING for reply in replies)
        names = ("requests", "cache_hits", "prompt_tokens", "cached_tokens", "completion_tokens")
        totals = {name: worker.totals[name] for name in names}
        return Stats(
            len(replies) - active, active, **totals, tokens_per_second=worker.tokens_per_second
        )

    def save_cache(self, path: str | os.PathLike[str]) -> None:
        """Write the prefix cache to a file, atomically. Requests pause meanwhile."""
        self._life.check()
        self._worker.call(
            functools.partial(
                persistence.save, self._worker, self._settings, checks.path("path", path)
            )
        )

    def load_cache(self, path: str | os.PathLike[str]) -> None:
        """Add a saved cache to this one. If it does not all fit, the most recently used part stays."""
        self._life.check()
        worker = self._worker
        state, slots = persistence.read(worker, self._settings, checks.path("path", path))
        for slot in slots:
            if slot.tokens and not worker.call(
                functools.partial(persistence.restore, worker, state, slot)
            ):
                tokens, reply = persistence.computable(worker, slot), Reply()
                if not tokens:
                    continue
                vocab = worker.runner.weights.vocab
                task = Scoring([*tokens, 0], len(tokens), slot.scope, reply, vocab)
                task.counted = True
                with Generation(self, reply) as generation:
                    self._open.add(reply, limited=False)
                    worker.submit(task)
                    generation.result()

    def _tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        return self._model.tokenize(text, add_special=add_special, parse_special=parse_special)

    def _submit(self, request: Request, reply: Reply) -> None:
        if request.kind != "tokens":
            reply.worker = self._worker.thread
        heavy = request.options.constraint or request.options.tools or request.has_media
        work = functools.partial(_prepare, self._preparer, self._worker, request, reply)
        (self._heavy if heavy else self._plain).put(work, reply, request.origin)


def _prepare(preparer: Preparer, worker: Worker, request: Request, reply: Reply) -> None:
    # Not a method: the engine's threads must not keep the engine alive.
    try:
        if not reply.done and (task := preparer.prepare(request, reply)):
            worker.submit(task)
    except BaseException as error:  # a panic in llguidance is no Exception
        reply.fail(error)


def _check_template(source: str) -> None:
    size = len(checks.c_string("chat_template", source))
    checks.integer("The size of chat_template in bytes", size, 1, MAX_TEMPLATE_BYTES)
    if "{{" not in source and "{%" not in source:
        raise InvalidInputError(
            f"chat_template must be Jinja source, not {checks.show(source)}. For a file, pass its text."
        )
