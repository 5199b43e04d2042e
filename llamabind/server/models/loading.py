"""Sizing and loading a model from its configuration, with the class that suits its kind."""

import contextlib
import logging
from typing import Any

import llamabind as lb
from llamabind.backend import defaults, system
from llamabind.backend.settings import DEFAULT_N_CTX
from llamabind.backend.weights import Kind, kind_of
from llamabind.core.loading import LoadOptions
from llamabind.embed.encoder import Encoder
from llamabind.engine.cache import limits, ram
from llamabind.files import source
from llamabind.files.header import Header
from llamabind.files.progress import cancellable
from llamabind.runtime import devices, host
from llamabind.server.models.model_entry import ENCODER_OPTIONS

Spec = dict[str, Any]
_WARM_UP = "a few words to run the kernels on"


class RerankingClassifier(lb.Classifier, lb.Reranker):
    """A model whose labels do not show whether it classifies or reranks. It serves both routes."""


def _only(spec: Spec, *keys: str) -> Spec:
    return {key: spec[key] for key in keys if key in spec}


def _locate(spec: Spec) -> source.Located:
    return source.locate(spec["source"], spec.get("revision"), spec.get("progress"))


@cancellable
def verify(spec: Spec) -> None:
    source.verify(_locate(spec).weights(), source.check_digests(spec["sha256"]))


def kind(spec: Spec) -> Kind:
    if spec.get("sha256"):
        verify(spec)  # before anything parses the file
    found = kind_of(_headers(spec))
    return Kind.EMBEDDER if found is Kind.GENERATOR and spec.get("pooling") else found


def _headers(spec: Spec) -> list[Header]:
    return _locate(spec).headers(spec.get("progress"))


def _class_for_head(header: Header) -> type[lb.Classifier | lb.Reranker]:
    is_regression = header.metadata.get("llamabind.problem_type") == "regression"
    if header.key("attention.causal") is not False or is_regression:
        return lb.Reranker
    labels = list(header.key("classifier.output_labels", ()))
    is_ambiguous = len(labels) < 2 or labels == ["LABEL_0", "LABEL_1"]
    return RerankingClassifier if is_ambiguous else lb.Classifier


def choose_context(spec: Spec, budget: int | None) -> Spec:
    """Choose `n_ctx` if the spec has none. A budget of 0 means that models share it, so choose a short one."""
    if spec.get("n_ctx") is not None:
        return {}
    device = spec.get("device", "auto")
    # The parent of an isolated model must not initialize a GPU driver.
    is_remote_device = spec.get("rpc") or (
        spec.get("isolated") and device != "cpu" and system.build().has_gpu
    )
    on_cpu = spec.get("gpu_layers") == 0 and device == "auto"
    gpus = {} if is_remote_device or on_cpu else devices.select(device)
    on_gpu = bool(gpus or is_remote_device)
    # The engine's own default suits a GPU with no budget, and a CPU whose budget is shared.
    if budget == (None if on_gpu else 0) or kind(spec) is not Kind.GENERATOR:
        return {}

    def needs(n_ctx: int) -> tuple[int, int]:
        options = _only(spec, "kv_type", "flash_attention", "revision")
        estimate = lb.estimate(spec["source"], n_ctx=n_ctx, device="cpu", **options)
        return estimate.weights, estimate.kv_cache + estimate.compute

    trained = lb.inspect(spec["source"], **_only(spec, "revision")).n_ctx_train or DEFAULT_N_CTX
    n_ctx = None
    if budget != 0 and not is_remote_device:
        free = [devices.describe(*pair).memory_free for pair in gpus.items()]
        total = sum(free) if gpus else host.available_memory() or 0
        with contextlib.suppress(lb.BackendError):  # this build has no estimates
            n_ctx = defaults.served_n_ctx(trained, total, budget, needs)
    if n_ctx is None and on_gpu:
        n_ctx = min(trained, DEFAULT_N_CTX)  # or the engine would outgrow the budget
    return {"n_ctx": n_ctx}


def size(spec: Spec) -> int:
    if kind(spec) is Kind.GENERATOR:
        options = _only(spec, "n_ctx", "kv_type", "flash_attention", "revision")
        # The total is similar on every device, and estimating for the CPU initializes no GPU driver.
        with contextlib.suppress(lb.BackendError):  # this build has no estimates
            return lb.estimate(spec["source"], device="cpu", **options).total
    return lb.inspect(spec["source"], **_only(spec, "revision")).size * 3 // 2


def cache_ram(spec: Spec, spare: int) -> int:
    """The size of a model's RAM prefix cache, when the budget has `spare` bytes left."""
    if kind(spec | {"sha256": None}) is not Kind.GENERATOR:
        return 0
    if spec.get("cache_ram") is not None:
        return limits.size("cache_ram", spec["cache_ram"])
    return max(0, min(spare, ram.default_limit()))


def load(spec: Spec) -> Any:
    """Load a model. An encoder ignores the options that only an engine takes."""
    its_kind = kind(spec)
    encoder_options = {
        Kind.EMBEDDER: ENCODER_OPTIONS,
        Kind.RERANKER: ("max_tokens", "truncate"),
    }.get(its_kind, ())
    if its_kind is Kind.GENERATOR and spec.get("truncate"):  # as when it is set for all models
        logging.getLogger("llamabind.server").warning(
            "truncate is not applied to %s, because it generates text.", spec["source"]
        )
    for key in ("pooling", "max_tokens"):
        if spec.get(key) and key not in encoder_options:
            raise lb.InvalidInputError(
                f"{key} is not an option of {its_kind.value}. Set it only for the models that take it, "
                "as with --set NAME.KEY=VALUE. For a generating model, put request options in defaults."
            )
    if encoder_options:
        encoder = lb.Embedder if its_kind is Kind.EMBEDDER else _class_for_head(_headers(spec)[0])
        keys = {"threads", *encoder_options, *LoadOptions.__annotations__} - {"truncate", "sha256"}
        return _warmed(encoder(spec["source"], **_only(spec, *keys)))
    options = _only(
        spec, *spec.keys() - {"source", "preload", "isolated", "sha256", *ENCODER_OPTIONS}
    )
    return (lb.IsolatedEngine if spec.get("isolated") else lb.Engine)(spec["source"], **options)


def _warmed(encoder: Encoder) -> Encoder:
    """A GPU loads or compiles each kernel on first use. An engine does its own warm-up."""
    if encoder.model.device == "cpu":
        return encoder
    try:
        if isinstance(encoder, lb.Embedder):
            encoder.embed([_WARM_UP])
        elif isinstance(encoder, lb.Classifier):
            encoder.predict([_WARM_UP])
        elif isinstance(encoder, lb.Reranker):
            encoder.score(_WARM_UP, [_WARM_UP])
    except BaseException:
        encoder.close()
        raise
    return encoder
