"""The scheduler decides which tokens go into the next step. It never touches the model.

A job is waiting or active, and only the scheduler moves it between the two. Jobs start in the order
of a `FairQueue`. Every job ends, because the oldest is passed or preempted a limited number of times,
and the oldest prompt has a share of every step.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from llamabind.engine.cache.prefix_cache import PrefixCache, Scope, Slot
from llamabind.engine.requests.fair_queue import FairQueue, Ticket
from llamabind.tokens import common_length, distinct_cells

MIN_SHARED_PREFIX = 8  # a job waits for another to evaluate a shared prefix at least this long
HEADROOM = 16  # cells that a job is expected to need soon
TURN = 8  # steps for one set of LoRA adapters; each switch makes llama.cpp rebuild its graph
OLDEST_SHARE = 4  # the oldest prompt gets at least 1/OLDEST_SHARE of a step's prompt tokens
TAIL = 16  # a prompt's next version most often differs within this many tokens of its end


class StepSizes(NamedTuple):
    """The most prompt tokens in one step, and other settings that depend on the device."""

    alone: int
    # The limit while someone reads a stream, and for low-priority prompts beside urgent work.
    beside_streams: int
    # Don't batch a prefill with decodes that hold more KV cells than this.
    max_mixed_cells: int | None = None
    parallel_masks: bool = False  # on the CPU, they would compete with ggml's spinning threads
    on_gpu: bool = False  # then work is queued ahead, and images are encoded in batches
    evicts_idle: bool = False  # whether idle prefixes in the KV cache would slow every step


CPU_STEPS = StepSizes(512, 128)


class Lead(NamedTuple):
    """Another job that is evaluating the first `length` tokens of this one."""

    job: "Job"
    length: int


class Job:
    """Tokens to evaluate. Logits are wanted for those from index `first_logit` on."""

    def __init__(self, tokens: list[int], first_logit: int, scope: Scope) -> None:
        self.tokens, self.first_logit, self.scope = tokens, first_logit, scope
        self.ticket = Ticket()  # the jobs of one request share it, and count as one
        self.slot: Slot | None = None
        self.reused = 0  # tokens that came from the cache
        self.tier = "pool"  # where they came from: "pool" (the KV cache), "ram" or "disk"
        self.decoding = False  # whether it is past its prompt
        self.scratch = False  # whether its tokens are discarded, not cached, when it ends
        self.suspect = False  # whether it was in a step that failed, and must run alone
        self.lead: Lead | None = None
        self.blocks: dict[int, int] = {}  # the start and end of each image or audio block
        self.checkpoints_due: set[int] = set()  # the lengths at which to take a checkpoint

    @property
    def evaluated(self) -> int:
        return len(self.slot.tokens) if self.slot else 0

    @property
    def seq(self) -> int:
        """The sequence of a job that has a slot."""
        assert self.slot
        return self.slot.seq

    @property
    def is_prefilling(self) -> bool:
        """A job that is decoding is far behind its logits only when it is being recomputed."""
        return not self.decoding or self.first_logit - self.evaluated > TAIL

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.evaluated

    def pause(self) -> None:
        """Called when it goes back to the queue."""


J = TypeVar("J", bound=Job)


class TokenRange(NamedTuple):
    """The range of a job's tokens that one step evaluates. The last `n_outputs` give logits."""

    start: int
    end: int
    n_outputs: int


class Scheduler(Generic[J]):
    """Holds the waiting and active jobs, and plans each step."""

    def __init__(
        self, cache: PrefixCache, n_ctx: int, max_parallel: int, n_batch: int, n_outputs: int
    ) -> None:
        self.cache = cache
        self.queue: FairQueue[J] = FairQueue()
        self.active: list[J] = []
        self._n_ctx, self._max_parallel = n_ctx, max_parallel
        self._n_batch, self._n_outputs = n_batch, n_outputs
        # Loads a longer prefix of a job from RAM or disk. It returns False while that is being read.
        self.recall: Callable[[J, int], bool] = lambda job, in_kv_cache: True
        self._too_large: J | None = None  # a waiting job that cannot fit until an active one ends
        self._turns: list[Hashable] = []  # sets of LoRA adapters; the first one runs now
        self._steps = 0
        self._block_ran = self._prompts_ran = False  # in the last step

    @property
    def waiting(self) -> list[J]:
        return self.queue.items

    def add(self, job: J) -> None:
        """Queue a job. A scratch job goes first, since it continues a request that was admitted."""
        self.queue.add(job, ahead=job.scratch)

    def admit(self) -> J | None:
        """Make the next waiting job active, if there is room or it can preempt others."""
        if not self.waiting or (job := self.queue.first(_running(self.active))) is self._too_large:
            return None
        staying = list(self.active)
        while staying and not self._fit_together([*staying, job]):
            running = _running(staying)
            if not (yielding := [other for other in staying if _displaces(job, other, running)]):
                self._too_large = job
                return None
            staying.remove(_first_to_yield(yielding, running))
        self.queue.take(job)
        for other in [other for other in self.active if other not in staying]:
            self._send_back(other)  # its tokens stay in the KV cache until their cells are needed
        self.active.append(job)
        return job

    def _fit_together(self, jobs: list[J]) -> bool:
        if len({job.ticket for job in jobs}) > self._max_parallel:
            return False
        room = self._n_ctx - HEADROOM * len(jobs)
        if sum(len(job.tokens) for job in jobs) <= room:
            return True
        scopes = {job.scope for job in jobs}
        cells = sum(distinct_cells(j.tokens for j in jobs if j.scope == scope) for scope in scopes)
        return cells <= room

    def remove(self, job: J) -> None:
        """End an active job. Its tokens stay cached."""
        self.active.remove(job)
        self.queue.end_turn(job.ticket.caller)
        self._too_large = None
        if job.slot:
            if job.scratch:
                self.cache.clear(job.slot)
            self.cache.release(job.slot)
        job.slot = job.lead = None

    def withdraw(self, unwanted: Callable[[J], bool]) -> list[J]:
        """Take some waiting jobs out of the queue, and return them."""
        gone = self.queue.withdraw(unwanted)
        if self._too_large in gone:
            self._too_large = None
        return gone

    def preempt(self) -> J | None:
        """The KV cache is full: send a job back to the queue, unless it is the only one."""
        if len(self.active) < 2:
            return None
        job = _first_to_yield(self.active, _running(self.active))
        if job.slot and not job.scratch:
            self.cache.evict_slot(job.slot)
        self._send_back(job)
        self._too_large = job
        return job

    def _send_back(self, job: J) -> None:
        self.remove(job)
        self.add(job)
        job.ticket.delays += 1
        job.pause()

    def plan(self, sizes: StepSizes, streaming: bool) -> dict[J, TokenRange]:
        """The next step: a token for each job that is decoding, then as much of the prompts as fits."""
        jobs = [job for job in self.active if job.slot or self._start(job)]
        suspect = next((job for job in jobs if job.suspect), None)
        jobs = [suspect] if suspect else self._in_turn(jobs)
        if job := self._next_block(jobs):
            return {job: TokenRange(job.evaluated, job.blocks[job.evaluated], 0)}

        if sizes.max_mixed_cells is not None:
            jobs = self._prefills_or_decodes(jobs, sizes.max_mixed_cells)

        plan: dict[J, TokenRange] = {}
        room, rows = self._n_batch, self._n_outputs

        def add(job: J, most: int, spare_rows: int = 0) -> int:
            nonlocal room, rows
            if not (part := _next_range(job, most, rows - spare_rows)):
                return 0
            plan[job] = part
            room -= part.end - part.start
            rows -= max(1, part.n_outputs)  # the shim checks one row of logits for every span
            return part.end - part.start

        prompts = [job for job in jobs if job.is_prefilling]
        for job in jobs:
            if not job.is_prefilling:
                add(job, room)
        if prompts:
            room = min(room, sizes.beside_streams if streaming else sizes.alone)
            oldest = min(prompts, key=lambda job: job.ticket.arrival)
            kept = min(oldest.unread, -(-room // OLDEST_SHARE))
            # Background work keeps its part of a step small, so that the step ends soon for others.
            foreground = max(0, min(job.ticket.priority for job in jobs))
            background = sizes.beside_streams
            for job in _in_reading_order(prompts):
                most = room if job.ticket.priority <= foreground else min(room, background)
                if job is oldest:
                    size, kept = add(job, max(most, kept)), 0
                else:
                    size = add(job, min(most, room - kept), spare_rows=bool(kept))
                if job.ticket.priority > foreground:
                    background -= size
        # In any other order, llama.cpp swaps whole rows of logits afterwards.
        return dict(sorted(plan.items(), key=lambda item: item[0].seq))

    def _in_turn(self, jobs: list[J]) -> list[J]:
        """The jobs of one set of LoRA adapters. The sets take turns, since a step can use only one."""
        adapter_sets = dict.fromkeys(job.scope.adapter_set for job in jobs)
        self._turns = [adapter_set for adapter_set in self._turns if adapter_set in adapter_sets]
        self._turns += [
            adapter_set for adapter_set in adapter_sets if adapter_set not in self._turns
        ]
        if len(self._turns) < 2:
            return jobs
        self._steps += 1
        if self._steps % TURN == 0:
            self._turns.append(self._turns.pop(0))
        return [job for job in jobs if job.scope.adapter_set == self._turns[0]]

    def _prefills_or_decodes(self, jobs: list[J], most_cells: int) -> list[J]:
        """Prefills and long decodes alternate, so that neither attends to the other's KV cells."""
        prompts = [job for job in jobs if job.is_prefilling]
        streams = [job for job in jobs if not job.is_prefilling]
        if not prompts or sum(job.evaluated for job in streams) <= most_cells:
            return jobs
        self._prompts_ran = not self._prompts_ran
        return prompts if self._prompts_ran else streams

    def _next_block(self, jobs: list[J]) -> J | None:
        """An image's block has a step to itself. Every other step goes to the jobs that have none."""
        at_a_block = [job for job in jobs if job.evaluated in job.blocks]
        others_are_due = self._block_ran and len(at_a_block) < len(jobs)
        if not at_a_block or others_are_due:
            self._block_ran = False
            return None
        self._block_ran = True
        return at_a_block[0]

    def record(self, job: J, part: TokenRange) -> None:
        """Record that a step has evaluated this range of the job's tokens."""
        assert job.slot
        job.slot.tokens += job.tokens[part.start : part.end]
        job.suspect = False
        if part.end in job.checkpoints_due:
            job.checkpoints_due.remove(part.end)
            self.cache.checkpoint(job.slot)

    def _start(self, job: J) -> bool:
        """Give the job a slot with its longest known prefix, unless a longer one is on its way."""
        if job.lead and job.lead.job.slot and job.lead.job.evaluated < job.lead.length:
            return False
        match = self.cache.match(job.tokens, job.first_logit, job.scope)
        if not self.recall(job, match.usable):
            return False
        match = self.cache.match(job.tokens, job.first_logit, job.scope)  # slots may have changed
        job.lead = self._find_lead(job, match.usable + MIN_SHARED_PREFIX)
        if job.lead:
            if self.cache.kv_cache.needs_checkpoints:
                job.lead.job.checkpoints_due.add(job.lead.length)
            return False
        job.slot = self.cache.take(match.slot, match.usable, job.scope, job.scratch)
        if not job.slot:
            return False
        job.reused = job.evaluated
        if self.cache.kv_cache.needs_checkpoints:
            places = [job.first_logit, job.first_logit - TAIL]
            if match.common >= MIN_SHARED_PREFIX:
                places.append(match.common)  # where two prompts diverged
            if job.blocks:  # so that another question does not encode the images again
                places.append(max(job.blocks.values()))
            job.checkpoints_due = {
                place
                for place in places
                if place > job.reused
                and not any(start < place < end for start, end in job.blocks.items())
            }
        return True

    def _find_lead(self, job: J, at_least: int) -> Lead | None:
        lead = None
        for other in self.active:
            # A job with a higher priority number could keep it waiting for many steps.
            if (
                other.slot
                and other.scope == job.scope
                and other.ticket.priority <= job.ticket.priority
            ):
                shared = min(job.first_logit, common_length(other.tokens, job.tokens))
                if shared >= at_least and shared > other.evaluated:
                    lead, at_least = Lead(other, shared), shared + 1
        return lead


def _running(jobs: list[J]) -> Counter[str]:
    """How many requests each caller has among these jobs."""
    return Counter(ticket.caller for ticket in {job.ticket for job in jobs})


def _first_to_yield(jobs: list[J], running: Counter[str]) -> J:
    """The job to preempt: the busiest caller's newest one with the highest priority number."""

    def rank(job: J) -> tuple[int, int, int]:
        ticket = job.ticket
        if ticket.overdue:
            return 0, 0, ticket.arrival
        return running[ticket.caller], ticket.priority, ticket.arrival

    return max(reversed(jobs), key=rank)


def _displaces(job: Job, other: Job, running: Counter[str]) -> bool:
    """Whether a waiting job may preempt an active one."""
    mine, theirs = job.ticket, other.ticket
    if theirs.overdue or job.scratch or other.scratch:  # scratch work cannot be resumed
        return False
    if mine.caller == theirs.caller:
        return mine.priority < theirs.priority
    return running[mine.caller] + 1 < running[theirs.caller]


def _in_reading_order(prompts: list[J]) -> list[J]:
    """Each caller's most urgent prompt, then each one's next. Among equals, the shortest is first."""
    counts, places = Counter[str](), {}
    for job in sorted(prompts, key=lambda job: (job.ticket.priority, job.unread)):
        counts[job.ticket.caller] += 1
        places[job] = counts[job.ticket.caller], job.unread
    return sorted(places, key=places.__getitem__)


def _next_range(job: Job, room: int, rows: int) -> TokenRange | None:
    """As much of a job as fits in `room` tokens and `rows` of logits, up to any checkpoint or block."""
    start = job.evaluated
    first_output = max(start, job.first_logit)
    end = min(
        len(job.tokens),
        start + room,
        first_output + rows,
        *(place for place in job.checkpoints_due if place > start),
        *(place for place in job.blocks if place >= start),
    )
    if end <= start or rows <= 0:
        return None
    return TokenRange(start, end, max(0, end - first_output))
