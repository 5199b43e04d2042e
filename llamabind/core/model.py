"""`Model`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from llamabind import checks
from llamabind.backend.adapters import AdapterChoice
from llamabind.backend.adapters import find as find_adapters
from llamabind.backend.chain import StepLike
from llamabind.backend.placement import Placement, SplitMode
from llamabind.backend.settings import KVType, RopeScaling, Settings
from llamabind.backend.weights import Weights
from llamabind.core.context import Context
from llamabind.core.sampler import Sampler
from llamabind.errors import InvalidInputError
from llamabind.files.header import read_header, read_model
from llamabind.files.progress import check as check_progress
from llamabind.files.source import Located, Source, check_digests, locate, verify
from llamabind.files.zeros import refuse_unfinished
from llamabind.runtime.lifetime import Handle, Lifetime, keeps_open


class Model(Handle):
    """A model's weights and vocabulary: read-only, and shared by any number of contexts.

    `source` is a GGUF file, a folder of safetensors, or a hub name `owner/repo[:Q4_K_M]`.
    docs/core.md explains the options.
    """

    def __init__(
        self,
        source: Source,
        *,
        device: str = "auto",
        gpu_layers: int | None = None,
        revision: str | None = None,
        sha256: str | Sequence[str] | None = None,
        vocab_only: bool = False,
        projector: Source | None = "auto",
        adapters: Mapping[str, Source] | None = None,
        rpc: Sequence[str] = (),
        progress: bool | None = None,
        mmap: bool | None = None,
        mlock: bool = False,
        split_mode: SplitMode = "layer",
        tensor_split: Sequence[float] | None = None,
        cpu_experts: bool | int = False,
        mtp: bool = False,
    ) -> None:
        placement = Placement(
            device, gpu_layers, mmap, mlock, split_mode, tensor_split, cpu_experts, rpc
        )
        placement.params.vocab_only = checks.flag("vocab_only", vocab_only)
        placement.params.load_mtp = checks.flag("mtp", mtp)
        if projector is not None:
            checks.path("projector", projector)
        digests = None if sha256 is None else check_digests(sha256)
        found = locate(source, revision, check_progress(progress))
        if digests is not None:
            verify(found.weights(), digests)
        headers = read_model(found.path(progress))
        if vocab_only and (adapters or mtp or projector not in ("auto", None)):
            raise InvalidInputError(
                "adapters, projector and mtp need the weights. Leave out vocab_only=True."
            )
        adapter_headers = find_adapters(adapters, progress)
        find_projector = _projector_finder(projector, found, progress)

        self._life = Lifetime("Model")
        self._life.survives_fork = not placement.gpus
        self._weights = self._life.build(
            lambda: Weights(self._life, headers, placement, adapter_headers, find_projector)
        )

    @property
    def _open(self) -> Weights:
        self._life.check()
        return self._weights

    @property
    def path(self) -> Path:
        """The GGUF file that was loaded; the first, of a split model."""
        return self._open.headers[0].path

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The file's keys and values, without arrays of over 1,024 items."""
        return MappingProxyType(self._open.metadata)

    @property
    def n_vocab(self) -> int:
        return self._open.vocab.size

    @property
    def n_ctx_train(self) -> int:
        return self._open.n_ctx_train

    @property
    def device(self) -> str:
        """Where the model runs: "cpu", a GPU such as "cuda:0", or "cuda" for several."""
        names = list(self._open.placement.gpus) or ["cpu"]
        return names[0] if len(names) == 1 else names[0].partition(":")[0]

    @property
    def layer_devices(self) -> tuple[str, ...]:
        """The device that holds each layer."""
        return self._life.run(self._weights.layer_devices)

    @keeps_open
    def tokenize(
        self, text: str, *, add_special: bool = True, parse_special: bool = False
    ) -> list[int]:
        """`add_special` adds BOS or EOS as the model wants; `parse_special` reads control tokens."""
        flags = (
            checks.flag("add_special", add_special),
            checks.flag("parse_special", parse_special),
        )
        return self._weights.vocab.tokenize(text, *flags)

    @keeps_open
    def detokenize(self, tokens: Iterable[int], *, special: bool = False) -> str:
        """`special` writes control tokens out."""
        ids = checks.tokens(tokens, self.n_vocab)
        return self._weights.vocab.detokenize(ids, checks.flag("special", special))

    @keeps_open
    def is_eog(self, token: int) -> bool:
        """Whether the token ends a generation."""
        return self._weights.vocab.is_eog(checks.integer("token", token, 0, self.n_vocab - 1))

    def context(
        self,
        *,
        n_ctx: int | None = None,
        n_seq: int = 1,
        threads: int | None = None,
        kv_type: KVType = "f16",
        n_batch: int | None = None,
        n_ubatch: int | None = None,
        flash_attention: bool | None = None,
        rope_scaling: RopeScaling | None = None,
        rope_freq_base: float | None = None,
        adapter: AdapterChoice = None,
    ) -> Context:
        """A new context, whose `n_seq` sequences share a pool of `n_ctx` tokens."""
        settings = Settings(
            n_ctx,
            n_seq,
            threads,
            kv_type,
            n_batch,
            n_ubatch,
            flash_attention,
            rope_scaling,
            rope_freq_base,
            self._open.adapters.blend(adapter),
        )
        return Context(self, self._open, settings)

    def sampler(self, *steps: StepLike) -> Sampler:
        """A new chain of steps from `llamabind.samplers`."""
        return Sampler(self, self._open, steps)


def _projector_finder(
    projector: Source | None, model: Located, progress: bool | None
) -> Callable[[], Path | None]:
    if projector is None:
        return lambda: None
    if projector == "auto":
        return lambda: model.projector(progress)
    # A projector that was asked for by name fails now, and not at the first image.
    header = read_header(locate(projector, None, progress).path(progress))
    refuse_unfinished(header)
    return lambda: header.path
