"""How many tokens go into a request and into a step."""

from llamabind.backend import determinism, system
from llamabind.backend.runner import Runner
from llamabind.backend.settings import Settings
from llamabind.engine.scheduler import CPU_STEPS, StepSizes

MIN_BATCH = 32  # a micro-batch must hold a token with its longest draft
MIXED_CELLS = 1024  # beyond this, attending to them costs a prefill more than a separate step


def request_length(runner: Runner, settings: Settings) -> int:
    """The most tokens in one request. Past its trained length a model writes garbage."""
    weights, given = runner.weights, settings.rope_scaling
    trained = weights.n_ctx_train or runner.max_length
    original = weights.key("rope.scaling.original_context_length") or trained
    factor = weights.key("rope.scaling.factor") or weights.key("rope.scale_linear") or 1
    if given:
        original, factor = given.original_n_ctx or original, given.factor
    elif weights.key("rope.scaling.type", "linear") not in ("linear", "yarn"):
        factor = 1
    # Some files state the length before their own scaling, and some the length after it.
    extended = original * factor if weights.rotary and factor > 1 else 0
    return int(min(runner.max_length, max(trained, extended)))


def step_sizes(runner: Runner, settings: Settings) -> StepSizes:
    """A GPU uses llama-server's sizes. On a CPU, more than one micro-batch only delays streams."""
    if runner.weights.placement.gpus:
        cores_are_free = runner.threads > 1 and not runner.weights.computes_on_cpu
        return StepSizes(
            runner.n_batch,
            runner.n_ubatch,
            None,
            cores_are_free,
            on_gpu=True,
            evicts_idle=runner.reads_whole_cache,
        )
    alone = settings.n_batch or max(CPU_STEPS.alone, runner.n_ubatch)
    has_kernel = system.kernels() != "upstream" and settings.kv_type in determinism.KV_TYPES
    apart = has_kernel and settings.flash_attention is not False  # each token reads its own cells
    return StepSizes(alone, min(alone, CPU_STEPS.beside_streams), None if apart else MIXED_CELLS)
