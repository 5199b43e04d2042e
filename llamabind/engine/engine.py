"""`Engine`, which connects a model, the threads that prepare requests, and the worker."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from typing_extensions import Unpack

from llamabind import checks
from llamabind.backend.adapters import AdapterFile
from llamabind.backend.adapters import find as find_adapters
from llamabind.backend.defaults import Demand, Serving
from llamabind.backend.runner import Runner
from llamabind.backend.settings import MAX_SEQUENCES, KVType, RopeScaling, Settings
from llamabind.backend.stopping import StopFlag
from llamabind.backend.weights import Kind
from llamabind.core.loading import Loaded, LoadOptions, load_for
from llamabind.core.model import Model
from llamabind.docstrings import also_takes
from llamabind.engine import sizes
from llamabind.engine.adapter_table import AdapterTable
from llamabind.engine.cache import persistence
from llamabind.engine.cache.limits import TierLimits
from llamabind.engine.cache.prefix_cache import Slot
from llamabind.engine.cache.saved import MIN_TOKENS
from llamabind.engine.dispatcher import Dispatcher, Facts, Intake, Method
from llamabind.engine.frontend import Frontend
from llamabind.engine.prepare import model_settings
from llamabind.engine.prepare.preparer import Preparer
from llamabind.engine.prepare.threads import PreparingThreads
from llamabind.engine.replies.generation import Generation
from llamabind.engine.replies.reply import Reply, Status
from llamabind.engine.replies.results import Stats, TemplateInfo
from llamabind.engine.requests.keywords import ChatOptions
from llamabind.engine.requests.request import Request
from llamabind.engine.speculation import setup as speculation
from llamabind.engine.tasks.score import ScoreTask
from llamabind.engine.worker import Worker
from llamabind.errors import InvalidInputError
from llamabind.files.progress import check as check_progress
from llamabind.files.source import Source
from llamabind.keyword_hints import explained
from llamabind.runtime import native
from llamabind.runtime.lifetime import Lifetime
from llamabind.tokens import distinct_cells

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

MAX_TEMPLATE_BYTES = 1 << 20
MAX_IMAGE_TOKENS = 65536
_HITS = ("pool_hits", "ram_hits", "disk_hits")


class _Setup(NamedTuple):
    """An engine's checked options."""

    demand: Demand
    chat_template: str | None
    speculate: Source | None
    tiers: TierLimits
    max_image_tokens: int | None
    owns_model: bool


class LocalDispatcher(Dispatcher):
    """Sends requests through the preparing threads to the worker. It has no reference
    to its `Engine`, so that those threads don't keep the engine alive."""

    def __init__(self, loaded: Loaded, setup: _Setup, intake: Intake) -> None:
        life, weights = loaded.life, loaded.weights
        weights.require(Kind.GENERATOR)
        settings, parallel, scratch = weights.sizes_for(setup.demand)
        runner = Runner.for_text(life, weights, settings)
        if weights.placement.gpus:
            native.interruptible(runner.warm_up, runner.stop.set)
        drafter = None
        if setup.speculate is not None:
            drafter = speculation.drafter(
                setup.speculate, list(setup.demand.draft), life, runner, settings
            )
        name, vocab = weights.headers[0].path.name, weights.vocab
        adapters, max_length = list(weights.adapters.ids), sizes.request_length(runner, settings)
        facts = Facts(name, vocab.size, runner.n_ctx, adapters, parallel, vocab.infill, max_length)
        seed = model_settings.keyword(weights.metadata, "seed")
        super().__init__(life, facts._replace(seed=seed), intake)

        self._settings, self._vocab = settings, vocab
        self.preparer = Preparer(runner, max_length, setup.chat_template, setup.max_image_tokens)
        steps = sizes.step_sizes(runner, settings)
        ram, self._disk = setup.tiers.open(weights, settings)
        self.worker = Worker(life, runner, parallel, scratch, drafter, steps, ram, self._disk)
        self._adapters = AdapterTable(life, self.worker, setup.owns_model)
        self.worker.start()
        self.thread = self.worker.thread
        # A preparation needs only the model, and `close` does not wait for a slow one.
        preparing = Lifetime("Engine", loaded.model_life)
        preparing.may_straggle = True
        life.on_close.append(lambda: preparing.close(wait=False))
        # Separate thread pools, so that schemas and images never delay a plain request.
        self._plain = PreparingThreads(preparing, "prompts")
        self._heavy = PreparingThreads(preparing, "constraints")

    def _dispatch(self, request: Request, reply: Reply) -> None:
        if request.options.adapter:
            keys = dict(self._adapters.bind(reply, request.options.adapter))
            options = dataclasses.replace(request.options, adapter=keys)
            request = dataclasses.replace(request, options=options)
        if request.kind != "tokens":
            reply.worker = self.worker.thread
        heavy = request.options.constraint or request.options.tools or request.has_media
        threads = self._heavy if heavy else self._plain
        work = functools.partial(self._prepare, request, reply)
        threads.put(work, reply, request.origin, request.new_ticket())

    def _prepare(self, request: Request, reply: Reply) -> None:
        try:
            if not reply.done and (task := self.preparer.prepare(request, reply)):
                if self._disk and len(task.tokens) > MIN_TOKENS and not task.scope.private:
                    self._disk.refresh()
                task.ticket = request.new_ticket()
                self.worker.submit(task)
        except BaseException as error:  # a panic in llguidance is no Exception
            reply.fail(error)

    def call(self, method: Method, *arguments: Any) -> Any:
        return getattr(self, method)(*arguments)

    def tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        return self.life.run(lambda: self._vocab.tokenize(text, add_special, parse_special))

    def detokenize(self, tokens: list[int]) -> str:
        return self.life.run(lambda: self._vocab.detokenize(tokens, True))

    def describe_template(self, arguments: dict[str, Any]) -> TemplateInfo:
        stop = StopFlag()
        self.life.on_close.append(stop.set)
        return self.life.run(lambda: self.preparer.describe_template(arguments, stop))

    def files(self) -> tuple[Path, Path | None]:
        """The model's file, and its projector's."""
        weights = self.worker.runner.weights
        return weights.headers[0].path, weights.projector.find()

    def stats(self) -> Stats:
        replies, worker = self._open.list(), self.worker
        active = sum(reply.status is Status.RUNNING for reply in replies)
        names = ("requests", "cache_hits", "prompt_tokens", "cached_tokens", "completion_tokens")
        totals = {name: worker.totals[name] for name in (*names, *_HITS)}
        return Stats(
            len(replies) - active,
            active,
            **totals,
            tokens_per_second=worker.tokens_per_second,
            pool_tokens=distinct_cells(list(slot.tokens) for slot in worker.cache.slots),
            ram_bytes=worker.tiers.ram.size,
            disk_bytes=self._disk.size if self._disk else 0,
        )

    def find_adapter(self, name: str, source: Source) -> Path:
        return find_adapters({name: source}, None)[name].path

    def set_adapter(self, name: str, path: Path | None) -> None:
        # Computing its key reads the whole file, so do that here while requests keep running.
        file = AdapterFile.read(find_adapters({name: path}, None)[name]) if path else None

        def change() -> None:
            self._adapters.change(name, file)
            self.facts = self.facts._replace(adapters=list(self._adapters.ids))

        self.worker.call(change)

    def save_cache(self, path: Path) -> None:
        worker = self.worker
        worker.runner.weights.identity.record()  # it may read all the weights, so keep it off the worker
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
        if not (tokens and self._adapters.bind_saved(reply, saved.scope.adapter_set)):
            return
        # Scoring one extra token puts all of the saved tokens into the KV cache.
        task = ScoreTask([*tokens, 0], len(tokens), saved.scope, reply, self._vocab)
        task.counted = True
        with Generation(self, self.life, reply) as generation:
            self._open.add(reply, limited=False)
            self.worker.submit(task)
            generation.result()


@also_takes(Model)
class Engine(Frontend):
    """Chat and generation, batched across callers. Make one, and call it from any thread or loop.

    Args:
        model_or_source: A `Model`, or the source of one, which the engine then loads and closes.
            With a source it takes `Model`'s keywords too.
        n_ctx: The size of the KV cache in tokens, shared by all requests. The default is the
            trained length up to 8,192, less if memory is short, and more on a GPU with room. One
            request is also limited to the trained length, unless `rope_scaling` extends it.
        max_parallel: How many requests run at once. The default is 32, or 4 on sliding-window and
            recurrent models. It is 12 on Metal, and lower on a GPU if that lets another layer fit.
        max_queue: How many more requests may wait before `OverloadedError`. No limit by default.
            A `caller` with less than an equal share of the requests is not refused.
        threads: CPU threads. The default is the physical cores that the process may use.
        kv_type: The KV cache's type: "f16", or a smaller one such as "q8_0".
        chat_template: Jinja source, in place of the model's.
        speculate: The method of speculative decoding: "ngram", "mtp", the source of a draft model,
            or False for none. "auto" and None mean "ngram" where it cannot change an answer.
        flash_attention: True, False, or None for llama.cpp's choice.
        rope_scaling: A `RopeScaling`, to run past the trained length.
        n_batch: The batch size, or the most tokens in one step. It must be at least 32. By default
            a step takes 2,048 prompt tokens on a GPU and 512 on the CPU.
        n_ubatch: The micro-batch size, at least 32 tokens. The default is 512, and up to
            2,048 on a GPU when experts are in RAM.
        cache_ram: Bytes of RAM for prefixes that are evicted from the KV cache; 0 keeps none. The
            default is a quarter of free memory, up to 8 GiB. It is allocated only as it fills.
        cache_dir: A folder that keeps prefixes after the process exits. Processes may share it.
        cache_disk: Bytes that the prefixes in that folder may take. The default is 16 GiB.
        defaults: Keywords of `chat`, for every request that does not override or conflict with them.
        max_image_tokens: Scale each image down to this many tokens. The default is the projector's own.
        tracer: An OpenTelemetry `Tracer`, to make a span for each request.
    """

    _dispatcher_class = LocalDispatcher

    @explained(LoadOptions)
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
        speculate: speculation.Speculate = "auto",
        flash_attention: bool | None = None,
        rope_scaling: RopeScaling | None = None,
        n_batch: int | None = None,
        n_ubatch: int | None = None,
        cache_ram: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_disk: int | None = None,
        defaults: ChatOptions | Mapping[str, Any] | None = None,
        max_image_tokens: int | None = None,
        tracer: "Tracer | None" = None,
        **load: Unpack[LoadOptions],
    ) -> None:
        settings = Settings(
            n_ctx, 1, threads, kv_type, n_batch, n_ubatch, flash_attention, rope_scaling
        )
        if max_parallel is not None:
            max_parallel = checks.integer("max_parallel", max_parallel, 1, MAX_SEQUENCES)
        _check_batch(settings, max_parallel)
        if max_image_tokens is not None:
            max_image_tokens = checks.integer(
                "max_image_tokens", max_image_tokens, 1, MAX_IMAGE_TOKENS
            )
        speculate = speculation.checked(speculate)
        if chat_template is not None:
            _check_template(chat_template)
        tiers = TierLimits.checked(cache_ram, cache_dir, cache_disk)
        intake = Intake(max_queue, defaults, tracer)
        if speculate == "mtp" and not isinstance(model_or_source, Model):
            load.setdefault("mtp", True)
        draft = speculation.find_draft(speculate, check_progress(load.get("progress")))
        drafts_on_gpu = speculate not in (None, "auto")
        serving = Serving(max_parallel, drafts_on_gpu, speculation.earlier_states(speculate))
        demand = Demand(settings, serving, draft, mtp=speculate == "mtp")
        owns_model = not isinstance(model_or_source, Model)
        setup = _Setup(demand, chat_template, speculate, tiers, max_image_tokens, owns_model)

        loaded = load_for("Engine", model_or_source, load, demand)
        self._model, self._life = loaded.model, loaded.life
        self._dispatcher = self._life.build(lambda: self._dispatcher_class(loaded, setup, intake))

    @property
    def model(self) -> Model:
        """The model that it runs."""
        self._life.check()
        return self._model


def _check_batch(settings: Settings, max_parallel: int | None) -> None:
    for name, size in (("n_batch", settings.n_batch), ("n_ubatch", settings.n_ubatch)):
        if size is not None:
            checks.integer(name, size, sizes.MIN_BATCH)
    if settings.n_batch and settings.n_batch < (max_parallel or 0):
        raise InvalidInputError(
            f"n_batch ({settings.n_batch}) must be at least max_parallel ({max_parallel})."
        )


def _check_template(source: str) -> None:
    size = len(checks.c_string("chat_template", source))
    checks.integer("The size of chat_template in bytes", size, 1, MAX_TEMPLATE_BYTES)
    if "{{" not in source and "{%" not in source:
        raise InvalidInputError(
            f"chat_template must be Jinja source, not {checks.show(source)}. For a file, pass its text."
        )
