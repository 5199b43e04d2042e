"""Load options: where a model's weights go, and how they are read."""

from collections.abc import Sequence
from typing import Any, Literal

from llamabind import checks
from llamabind.capi._library import ffi, lib
from llamabind.errors import InvalidInputError
from llamabind.runtime import devices
from llamabind.runtime.upstream_text import EXPERT_TENSORS

SplitMode = Literal["layer", "tensor"]


class Placement:
    """Validated load options as `llama_model_params`. It keeps alive the arrays that they point to."""

    def __init__(
        self,
        device: str = "auto",
        gpu_layers: int | None = None,
        mmap: bool | None = None,
        mlock: bool = False,
        split_mode: SplitMode = "layer",
        tensor_split: Sequence[float] | None = None,
        cpu_experts: bool | int = False,
        rpc: Sequence[str] = (),
        vocab_only: bool = False,
        mtp: bool = False,
    ) -> None:
        checks.choice("split_mode", split_mode, ("layer", "tensor"))
        if not isinstance(cpu_experts, bool):
            checks.integer("cpu_experts", cpu_experts, 0, 512)
        if gpu_layers is not None:
            gpu_layers = checks.integer("gpu_layers", gpu_layers, -1)
        checks.flag("vocab_only", vocab_only)
        devices.check_name(device)
        wants_gpu = gpu_layers or tensor_split is not None or split_mode != "layer"
        if device == "auto" and (gpu_layers == 0 or vocab_only) and not (wants_gpu or rpc):
            device = "cpu"  # so that no driver starts
        self.gpus = devices.remote(rpc) | devices.select(device)
        self.params = params = ffi.new(
            "struct llama_model_params *", lib.llama_model_default_params()
        )
        params.vocab_only = vocab_only
        params.load_mtp = checks.flag("mtp", mtp)
        self._arrays: list[Any] = []
        # Whether we may choose what goes to the GPUs.
        self.flexible = (
            gpu_layers is None
            and tensor_split is None
            and split_mode == "layer"
            and not cpu_experts
        )

        if gpu_layers is not None:
            params.n_gpu_layers = gpu_layers
        if wants_gpu and not self.gpus:
            raise InvalidInputError(
                f"gpu_layers, split_mode and tensor_split need a GPU, but device={device!r} selects the "
                "CPU on this machine. Leave them out, or run `llamabind doctor` to see the devices."
            )
        params.devices = self.keep("ggml_backend_dev_t[]", [*self.gpus.values(), ffi.NULL])
        params.split_mode = getattr(lib, f"LLAMA_SPLIT_MODE_{split_mode.upper()}")
        if tensor_split is not None:
            shares = checks.items("tensor_split", tensor_split, "numbers")
            shares = [checks.number("A share in tensor_split", share, 0) for share in shares]
            if len(shares) != len(self.gpus) or not any(shares):
                raise InvalidInputError(
                    f"tensor_split needs a share for each of {list(self.gpus)}."
                )
            padding = [0.0] * (lib.llama_max_devices() - len(shares))
            params.tensor_split = self.keep("float[]", shares + padding)

        mapped = mmap is None or checks.flag("mmap", mmap)
        if checks.flag("mlock", mlock):
            params.load_mode = (
                lib.LLAMA_LOAD_MODE_MMAP_MLOCK if mapped else lib.LLAMA_LOAD_MODE_MLOCK
            )
        elif mmap is not None:
            params.load_mode = lib.LLAMA_LOAD_MODE_MMAP if mapped else lib.LLAMA_LOAD_MODE_NONE

        if cpu_experts and self.gpus:
            layers = r"\d+" if cpu_experts is True else "|".join(map(str, range(cpu_experts)))
            pattern = self.keep("char[]", rf"blk\.({layers}){EXPERT_TENSORS}".encode())
            rules = [(pattern, lib.ggml_backend_cpu_buffer_type()), (ffi.NULL, ffi.NULL)]
            params.tensor_buft_overrides = self.keep(
                "struct llama_model_tensor_buft_override[]", rules
            )

    def for_draft(self) -> "Placement":
        """Use the same GPUs, except for RPC workers, where each drafted token would cost a round trip."""
        draft = Placement("cpu")
        draft.gpus = {name: gpu for name, gpu in self.gpus.items() if not name.startswith("rpc")}
        draft.params.devices = draft.keep("ggml_backend_dev_t[]", [*draft.gpus.values(), ffi.NULL])
        return draft

    def free_memory(self) -> dict[str, int]:
        """The free bytes on each GPU. Raises `BackendError` if one is busy."""
        return {name: devices.describe(name, gpu).memory_free for name, gpu in self.gpus.items()}

    @property
    def is_metal(self) -> bool:
        return any(name.startswith("metal") for name in self.gpus)

    @property
    def is_remote(self) -> bool:
        return any(name.startswith("rpc") for name in self.gpus)

    @property
    def splits_tensors(self) -> bool:
        return bool(self.params.split_mode == lib.LLAMA_SPLIT_MODE_TENSOR)

    @property
    def has_experts_in_ram(self) -> bool:
        rules, index = self.params.tensor_buft_overrides, 0
        while rules and rules[index].pattern:
            if lib.ggml_backend_buft_is_host(rules[index].buft):
                return True
            index += 1
        return False

    def check_cache(self, kv_type: str) -> None:
        raw_type = getattr(lib, f"GGML_TYPE_{kv_type.upper()}")
        for name, gpu in self.gpus.items():
            if not lib.lb_device_can_cache(gpu, raw_type):
                raise InvalidInputError(f"{name} lacks kv_type={kv_type!r}. Use 'f16' or 'q8_0'.")

    def our_name(self, native_name: bytes) -> str:
        """Our name for one of ggml's devices. An empty name is RAM."""
        ours = {ffi.string(lib.ggml_backend_dev_name(h)): name for name, h in self.gpus.items()}
        return ours.get(native_name, native_name.decode() or "cpu")

    def keep(self, ctype: str, values: object) -> Any:
        self._arrays.append(ffi.new(ctype, values))
        return self._arrays[-1]
