"""Defaults that depend on the device, for engines, embedders and the server.

On a GPU, offloading layers has priority. We offload as many as fit beside the smallest useful context,
which is llama-server's default, and the other defaults use only the memory that is left.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from llamabind.backend.memory_estimate import default_n_ctx
from llamabind.backend.offload import OffloadPlanner, Traits, read_traits
from llamabind.backend.placement import Placement
from llamabind.backend.settings import CELL_BLOCK, DEFAULT_N_CTX, MAX_N_CTX, MAX_SEQUENCES, Settings
from llamabind.capi import _loader
from llamabind.errors import Error
from llamabind.files.header import Header

FEWEST_SEQUENCES = 4  # llama-server's number
# Metal reserves a copy of one layer's KV cache for each sequence.
METAL_SEQUENCES = 16
METAL_PACKED_TEXTS = 8
SEQUENCE_ALLOWANCE = 64 << 20  # bytes of the margin that an engine's extra sequences may take
# llama.cpp probes flash attention with one token for each sequence. At this batch size, a layer in RAM
# offloads its work to the GPU, which llama.cpp mistakes for a reason to turn flash attention off.
OFFLOADED_BATCH = 32
TYPICAL_REQUEST = 2048  # tokens
EXPERT_UBATCHES = (2048, 1024)  # each micro-batch of a prompt copies the experts to the GPU
SERVED_N_CTX = 32768  # an agent's first message can take 12,000 tokens


class Serving(NamedTuple):
    """The options of an engine that affect how many sequences it needs."""

    max_parallel: int | None = None
    speculates: bool = False
    earlier_states: int = 0  # rollback states for each sequence, if the model is recurrent


class Demand(NamedTuple):
    """What needs memory beside the weights: one context, and perhaps a second one for drafting."""

    settings: Settings = Settings()
    serving: Serving | None = None  # None for a context that is not an engine's
    draft: Sequence[Header] = ()
    mtp: bool = False


class Sizes(NamedTuple):
    """A context's settings, and the use of its sequences. The remaining ones hold cached prefixes."""

    settings: Settings
    parallel: int = 1
    scratch: int = 0  # for scoring the labels of `choices`


class Packing(NamedTuple):
    """The maximum numbers of tokens and texts in one batch of an embedder."""

    tokens: int
    texts: int


def place(
    headers: Sequence[Header],
    placement: Placement,
    demand: Demand,
    find_projector: Callable[[], Path | None],
) -> Sizes | None:
    """Before loading, offload fewer layers until `demand` fits too, and choose the context's sizes.

    Returns None if there is no GPU, or if the user has fixed the placement.
    """
    if not (placement.gpus and placement.flexible) or placement.params.vocab_only:
        return None
    if (traits := read_traits(headers, placement)) is None:
        return None  # loading will report what is wrong with the file
    placement.check_cache(demand.settings.kv_type)
    planner = OffloadPlanner(headers, placement, demand.draft, demand.mtp, find_projector)
    return _on_gpus(planner, traits, demand)


def size(headers: Sequence[Header], placement: Placement, demand: Demand, traits: Traits) -> Sizes:
    """After loading, choose the context's sizes from the memory that is free."""
    if placement.gpus and _loader.has_part("fit") and not placement.splits_tensors:
        return _on_gpus(
            OffloadPlanner(headers, placement, demand.draft, demand.mtp), traits, demand
        )
    return _candidates(placement, traits, demand)[0]


def _on_gpus(planner: OffloadPlanner, traits: Traits, demand: Demand) -> Sizes:
    candidates = _candidates(planner.placement, traits, demand)
    least = candidates[-1].settings
    if demand.serving and least.n_ctx is None and not planner.placement.is_remote:
        with contextlib.suppress(Error):  # creating the context will report the error
            least = replace(least, n_ctx=_n_ctx(planner, least, candidates[0].parallel))
    planner.fit(least)
    if not demand.serving:
        return candidates[0]
    with contextlib.suppress(Error):
        least = _with_ubatch(planner, least)
        allowance = 0 if demand.draft else SEQUENCE_ALLOWANCE  # a draft model needs the margin
        enough = {name: min(0, spare - allowance) for name, spare in planner.spare(least).items()}
        layers = planner.placement.params.n_gpu_layers
        some_in_ram = 0 <= layers <= planner.headers[0].key("block_count", 0)
        for each in candidates[:-1]:
            if some_in_ram and each.settings.n_seq >= OFFLOADED_BATCH:
                continue
            settings = replace(each.settings, n_ctx=least.n_ctx, n_ubatch=least.n_ubatch)
            if all(spare >= enough[name] for name, spare in planner.spare(settings).items()):
                return each._replace(settings=settings)
    return candidates[-1]._replace(settings=least)


def _candidates(placement: Placement, traits: Traits, demand: Demand) -> list[Sizes]:
    """Ways to allocate the sequences, from the preferred one to the one that needs the least memory."""
    if not (serving := demand.serving):
        return [Sizes(demand.settings)]
    earlier_states = serving.earlier_states if traits.recurrent else 0
    base, given = replace(demand.settings, earlier_states=earlier_states), serving.max_parallel
    most = min(MAX_SEQUENCES, base.n_batch or MAX_SEQUENCES)  # llama.cpp needs n_batch >= n_seq
    if traits.recurrent or traits.window > 0:  # each sequence has a state or a window of its own
        parallel, cached, scratch = given or 4, 4, 1
    else:
        parallel = given or min(32, most // 2)
        cached = max(8, 32 - parallel)
        scratch = max(1, min(8, most - parallel - cached))
    total = min(most, parallel + cached + scratch)
    candidates = [Sizes(replace(base, n_seq=total), parallel, scratch)]
    if not placement.gpus:
        return candidates

    fewest = min(total, max(FEWEST_SEQUENCES, (given or 0) + 1))
    for n_seq in sorted({24, METAL_SEQUENCES, 12, 8, 6, 5, fewest}, reverse=True):
        if fewest <= n_seq < total:
            running = given or min(parallel, n_seq - max(1, n_seq // 4))
            candidates.append(Sizes(replace(base, n_seq=n_seq), running, 1))
    if placement.is_metal:
        candidates = [c for c in candidates if c.settings.n_seq <= max(METAL_SEQUENCES, fewest)]
    if not serving.speculates:  # drafts need more rows of logits
        last = candidates[-1]
        candidates.append(last._replace(settings=replace(last.settings, n_outputs=fewest)))
    return candidates


def _n_ctx(planner: OffloadPlanner, settings: Settings, parallel: int) -> int | None:
    """The longest useful context that leaves half of the GPUs' spare memory for other models.

    It is None if that is no longer than the CPU's default.
    """
    header = planner.headers[0]
    shortest = default_n_ctx(header)
    if not isinstance(trained := header.key("context_length"), int) or trained < TYPICAL_REQUEST:
        return None
    useful = min(MAX_N_CTX, max(trained, parallel * TYPICAL_REQUEST))
    if useful <= shortest:
        return None
    small, large = (planner.use(replace(settings, n_ctx=n)) for n in (shortest, useful))
    if "cpu" in large and large["cpu"].kv_cache:
        return None  # the cache of the layers in RAM would grow too
    share = 1.0
    for name, room in planner.room.items():
        if name in small and (growth := sum(large[name]) - sum(small[name])) > 0:
            beside_weights = room - small[name].weights
            allowed = min(beside_weights, (planner.free[name] - small[name].weights) // 2)
            share = min(share, (allowed - small[name].kv_cache - small[name].compute) / growth)
    n_ctx = int(shortest + share * (useful - shortest)) // CELL_BLOCK * CELL_BLOCK
    return n_ctx if n_ctx > shortest else None


def _with_ubatch(planner: OffloadPlanner, settings: Settings) -> Settings:
    """With experts in RAM, choose the largest micro-batch that keeps every offloaded layer on the GPU."""
    has_experts = planner.headers[0].key("expert_count")
    if settings.n_ubatch is None and has_experts and planner.placement.has_experts_in_ram:
        for n_ubatch in EXPERT_UBATCHES:
            if n_ubatch <= (settings.n_batch or n_ubatch):
                larger = replace(settings, n_ubatch=n_ubatch)
                if planner.fits_same_layers(larger):
                    return larger
    return settings


def served_n_ctx(
    trained: int, free: int, budget: int | None, needs: Callable[[int], tuple[int, int]]
) -> int | None:
    """For a server on the CPU or under a budget: the longest context that leaves half of `free`.

    `needs(n_ctx)` returns the bytes of the weights and of the context. None means the engine's default.
    """
    n_ctx = min(SERVED_N_CTX, trained)
    while n_ctx > DEFAULT_N_CTX:
        weights, context = needs(n_ctx)
        if 2 * context <= free - weights and (budget is None or weights + context <= budget):
            return n_ctx
        n_ctx //= 2
    return None


def packing(header: Header, placement: Placement) -> Packing:
    if not placement.gpus:
        return Packing(256, 128)  # attention spans the whole batch, so small batches are faster
    has_cache = header.key("attention.causal", True)
    return Packing(2048, METAL_PACKED_TEXTS if placement.is_metal and has_cache else 128)
