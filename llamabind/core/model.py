"""`Model`: loaded weights and a tokenizer, from which contexts and samplers are made."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from llamabind import checks
from llamabind.backend.adapters import AdapterChoice
from llamabind.backend.adapters import find as find_adapters
from llamabind.backend.chain import StepLike
from llamabind.backend.defaults import Demand
from llamabind.backend.detokenizer import Detokenizer
from llamabind.backend.placement import Placement, SplitMode
from llamabind.backend.settings import KVType, RopeScaling, Settings
from llamabind.backend.weights import Weights
from llamabind.core.context import Context
from llamabind.core.sampler import Sampler
from llamabind.errors import InvalidInputError
from llamabind.files import ollama
from llamabind.files.header import read_header
from llamabind.files.incomplete_download import refuse_unfinished
from llamabind.files.progress import ProgressOption, cancellable
from llamabind.files.source import Located, Source, check_digests, locate, verify
from llamabind.keyword_hints import explained, with_hints
from llamabind.runtime.lifetime import Handle, Lifetime, keeps_open


@with_hints
class Model(Handle):
    """A model's weights and vocabulary: read-only, and shared by any number of contexts.

    Args:
        source: A GGUF file, a folder of safetensors, a hub name `owner/repo[:Q4_K_M]`, or
            `ollama://name:tag` for a model in Ollama's local store.
        device: "auto", "cpu", "cuda", "vulkan" or "metal", with an optional ":index".
        gpu_layers: The number of layers to offload to the GPU, or -1 for all. The default is as many as fit.
        revision: A branch, tag or commit, for a hub name.
        sha256: The SHA-256 digest that the file must have, or a list with one for each shard.
        vocab_only: Load only the tokenizer.
        projector: The source of the mmproj file, for images and audio. "auto" looks for the model's own.
        adapters: A dict of name to the source of a LoRA adapter.
        rpc: The "host:port" addresses of RPC workers to spread the layers over.
        progress: Whether downloads and conversions show a progress bar, as they do by default on a
            terminal. It can also be a function that takes a `Progress`, and cancels loading by raising.
        mmap: Memory-map the file instead of reading it.
        mlock: Keep the weights out of swap.
        split_mode: How to divide the model among GPUs: by "layer" or by "tensor".
        tensor_split: The share of the model that each GPU gets.
        cpu_experts: Keep mixture-of-experts weights in RAM: True for all layers, or N for the first N.
        mtp: Also load the multi-token prediction (MTP) layers, for an engine with `speculate="mtp"`.
    """

    _demand = Demand()

    @explained()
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
        progress: ProgressOption = None,
        mmap: bool | None = None,
        mlock: bool = False,
        split_mode: SplitMode = "layer",
        tensor_split: Sequence[float] | None = None,
        cpu_experts: bool | int = False,
        mtp: bool = False,
    ) -> None:
        placement = Placement(
            device,
            gpu_layers,
            mmap,
            mlock,
            split_mode,
            tensor_split,
            cpu_experts,
            rpc,
            vocab_only,
            mtp,
        )
        if projector is not None:
            checks.path("projector", projector)
        digests = None if sha256 is None else check_digests(sha256)
        found = locate(source, revision, progress)
        if digests is not None:
            verify(cancellable(found.weights)(), digests)
        headers = found.headers(progress)
        if vocab_only and (adapters or mtp or projector not in ("auto", None)):
            raise InvalidInputError(
                "adapters, projector and mtp need the weights. Leave out vocab_only=True."
            )
        adapter_headers = find_adapters(adapters, progress)
        find_projector = _projector_finder(projector, found, progress)

        self._life = Lifetime("Model")
        self._life.survives_fork = not placement.gpus

        def load() -> Weights:
            with ollama.explaining(headers[0]):
                parts = headers, placement, adapter_headers, find_projector, self._demand
                return Weights(self._life, *parts, progress)

        self._weights = cancellable(self._life.build)(load)

    @classmethod
    def _for(cls, demand: Demand, source: Source, **options: Any) -> "Model":
        """Load a model, leaving GPU memory for `demand` instead of for the default context."""
        model = cls.__new__(cls)
        model._demand = demand
        cls.__init__(model, source, **options)
        return model

    def _describe(self) -> str:
        return f"{self.path.name} on {self.device}"

    @property
    def _open(self) -> Weights:
        self._life.check()
        return self._weights

    @property
    def handle(self) -> Any:
        """The `llama_model *`, for `llamabind.capi`. It is valid while this model is open."""
        return self._open.raw

    @property
    def path(self) -> Path:
        """The GGUF file that was loaded, or the first shard of a split model."""
        return self._open.headers[0].path

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The GGUF metadata, except for arrays of more than 1,024 items."""
        return MappingProxyType(self._open.metadata)

    @property
    def n_vocab(self) -> int:
        """The size of the vocabulary. Token ids count from 0."""
        return self._open.vocab.size

    @property
    def n_ctx_train(self) -> int:
        """The context length that the model was trained on, in tokens."""
        return self._open.n_ctx_train

    @property
    def device(self) -> str:
        """Where the model runs: "cpu", a GPU such as "cuda:0", or "cuda" for several."""
        placement = self._open.placement
        nothing_fitted = placement.flexible and placement.params.n_gpu_layers == 0
        names = ["cpu"] if nothing_fitted else list(placement.gpus) or ["cpu"]
        return names[0] if len(names) == 1 else names[0].partition(":")[0]

    @property
    def layer_devices(self) -> tuple[str, ...]:
        """The device that holds each layer."""
        return self._life.run(self._weights.layer_devices)

    @keeps_open
    @explained()
    def tokenize(
        self, text: str, *, add_special: bool = True, parse_special: bool = False
    ) -> list[int]:
        """The token ids of `text`.

        Args:
            add_special: Add BOS and EOS tokens, if the model is configured to use them.
            parse_special: Whether the text of a control token becomes that token.
        """
        flags = (
            checks.flag("add_special", add_special),
            checks.flag("parse_special", parse_special),
        )
        return self._weights.vocab.tokenize(text, *flags)

    @keeps_open
    def detokenize(self, tokens: Iterable[int], *, special: bool = False) -> str:
        """The text of `tokens`. With `special`, control tokens are written out."""
        ids = checks.tokens(tokens, self.n_vocab)
        return self._weights.vocab.detokenize(ids, checks.flag("special", special))

    def detokenizer(self, *, special: bool = False) -> Detokenizer:
        """A `Detokenizer`, for tokens that arrive one at a time. With `special`, it writes control tokens."""
        return Detokenizer(self._life, self._open.vocab, special)

    @keeps_open
    def is_eog(self, token: int) -> bool:
        """Whether `token` ends a generation."""
        return self._weights.vocab.is_eog(checks.integer("token", token, 0, self.n_vocab - 1))

    @explained()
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
        """Create a context, which has a KV cache and compute threads of its own.

        Args:
            n_ctx: The size of the KV cache in tokens, shared by all sequences and rounded up to a
                multiple of 256. The default is the trained length up to 8,192, or less if memory is short.
            n_seq: The number of sequences, up to 256.
            threads: The number of CPU threads. The default is one for each physical core that we may use.
            kv_type: The data type of the KV cache: "f16", or a smaller one such as "q8_0".
            n_batch: The batch size in tokens. Longer inputs are split for you.
            n_ubatch: The micro-batch size in tokens.
            flash_attention: True, False, or None for llama.cpp's choice.
            rope_scaling: A `RopeScaling`, to run past the trained length.
            rope_freq_base: The RoPE base frequency, to override the model's.
            adapter: The name of one of the model's LoRA adapters, or a dict of name to scale.
        """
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
            self._open.adapters.adapter_set(adapter),
        )
        return Context(self, self._open, settings)

    def sampler(self, *steps: StepLike) -> Sampler:
        """Create a sampler that runs `steps`, which come from `llamabind.samplers`, in order."""
        return Sampler(self, self._open, steps)


def _projector_finder(
    projector: Source | None, model: Located, progress: ProgressOption
) -> Callable[[], Path | None]:
    if projector is None:
        return lambda: None
    if projector == "auto":
        return lambda: model.projector(progress)
    # Check a projector that the caller named now, so that it does not fail at the first image.
    header = read_header(locate(projector, None, progress).path(progress))
    refuse_unfinished(header)
    return lambda: header.path
