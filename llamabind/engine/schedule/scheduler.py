"""Which tokens go into the next step. It never touches the model.

Jobs start in the order of their arrival. The oldest is never set aside, so every job ends.
"""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from llamabind.engine.schedule.cache import Cache, Scope, Slot
from llamabind.tokens import common_length, distinct_cells

CHUNK = 512  # prompt tokens in a step
FLOWING_CHUNK = 128  # the same, while someone is reading a stream
WORTH_WAITING = 8  # shared tokens for which a job waits until another has evaluated them
HEADROOM = 16  # cells that a job is expected to need soon
TURN = 8  # steps for one blend of adapters; a change costs llama.cpp a new graph
TAIL = 16  # a prompt's next version most often differs within this many tokens of its end


class Job:
    """Tokens to evaluate. Logits are wanted for those from index `need` on."""

    def __init__(self, tokens: list[int], need: int, scope: Scope) -> None:
        self.tokens, self.need, self.scope = tokens, need, scope
        self.request: Hashable = object()  # the jobs of one request count as one
        self.slot: Slot | None = None
        self.reused = 0
        self.flowing = False  # whether it is past its prompt
        self.scratch = False  # whether its tokens are not worth a place in the cache
        self.suspect = False  # whether it was in a step that failed
        self.leader: tuple[Job, int] | None = None
        self.blocks: dict[int, int] = {}  # the start and end of each range that must stay whole
        self.marks: set[int] = set()  # lengths at which to take a checkpoint

    @property
    def evaluated(self) -> int:
        return len(self.slot.tokens) if self.slot else 0


J = TypeVar("J", bound=Job)


class Piece(NamedTuple):
    start: int
    end: int
    n_outputs: int


class Scheduler(Generic[J]):
    def __init__(
        self, cache: Cache, n_ctx: int, max_parallel: int, n_batch: int, n_outputs: int
    ) -> None:
        self.cache = cache
        self.waiting: deque[J] = deque()
        self.active: list[J] = []
        self._n_ctx, self._max_parallel = n_ctx, max_parallel
        self._n_batch, self._n_outputs = n_batch, n_outputs
        self._too_large: J | None = None  # a waiting job that cannot fit until an active one ends
        self._turns: list[Hashable] = []
        self._steps, self._block_ran = 0, False

    def admit(self) -> J | None:
        """Make the next waiting job active, if there is room for it."""
        if not self.waiting or self.waiting[0] is self._too_large:
            return None
        jobs = [*self.active, self.waiting[0]]
        if len({job.request for job in jobs}) > self._max_parallel:
            return None
        room = self._n_ctx - HEADROOM * len(jobs)
        if self.active and sum(len(job.tokens) for job in jobs) > room:
            scopes = {job.scope for job in jobs}
            shared = sum(
                distinct_cells(j.tokens for j in jobs if j.scope == scope) for scope in scopes
            )
            if shared > room:
                self._too_large = self.waiting[0]
                return None
        self.active.append(self.waiting.popleft())
        return self.active[-1]

    def remove(self, job: J) -> None:
        """End an active job. Its tokens stay cached."""
        self.active.remove(job)
        self._too_large = None
        if job.slot:
            if job.scratch:
                self.cache.clear(job.slot)
            self.cache.release(job.slot)
        job.slot = job.leader = None

    def withdraw(self, unwanted: Callable[[J], bool]) -> list[J]:
        """Take some waiting jobs out of the queue, and return them."""
        kept, gone = deque[J](), list[J]()
        for job in self.waiting:
            (gone if unwanted(job) else kept).append(job)
        self.waiting = kept
        if self._too_large in gone:
            self._too_large = None
        return gone

    def set_aside(self) -> J | None:
        """The pool is full: send the newest job back to wait, unless it is the only one."""
        if len(self.active) < 2:
            return None
        job = self.active[-1]
        if job.slot:
            self.cache.clear(job.slot)
        self.remove(job)
        self.waiting.appendleft(job)
        self._too_large = job
        return job

    def plan(self, chunk: int = CHUNK) -> dict[J, Piece]:
        jobs = [job for job in self.active if job.slot or self._start(job)]
        jobs = [job for job in jobs if job.suspect][:1] or self._in_turn(jobs)
        if block := self._next_block(jobs):
            return block
        plan: dict[J, Piece] = {}
        room, rows = self._n_batch, self._n_outputs
        for job in sorted(jobs, key=lambda job: not job.flowing):
            start = job.evaluated
            first_output = max(start, job.need)
            # A flowing job is behind its outputs only when it is being recomputed.
            reading = not job.flowing or job.need - start > TAIL
            marks = [at for at in job.marks if at > start] + [
                at for at in job.blocks if at >= start
            ]
            end = min(
                len(job.tokens),
                start + (min(room, chunk) if reading else room),
                first_output + rows,
                *marks,
            )
            if end > start and rows:
                plan[job] = Piece(start, end, max(0, end - first_output))
                room -= end - start
                rows -= max(1, plan[job].n_outputs)  # the shim checks a row of every piece
                chunk -= (end - start) * reading
        # In any other order, llama.cpp swaps whole rows of logits afterwards.
        return dict(sorted(plan.items(), key=lambda item: item[0].slot.seq if item[0].slot else 0))

    def _in_turn(self, jobs: list[J]) -> list[J]:
        """The jobs of one blend of adapters. Blends take turns, since a step can have only one."""
        blends = dict.fromkeys(job.scope.blend for job in jobs)
        self._turns = [blend for blend in self._turns if blend in blends]
        self._turns += [blend for blend in blends if blend not in self._turns]
        if len(self._turns) < 2:
            return jobs
        self._steps += 1
        if self._steps % TURN == 0:
            self._turns.append(self._turns.pop(0))
        return [job for job in jobs if job.scope.blend == self._turns[0]]

    def _next_block(self, jobs: list[J]) -> dict[J, Piece]:
        """An image's block has a step to itself. Every other step goes to the jobs that have none."""
        blocked = [job for job in jobs if job.evaluated in job.blocks]
        self._block_ran = bool(blocked) and not (self._block_ran and len(blocked) < len(jobs))
        return {j: Piece(j.evaluated, j.blocks[j.evaluated], 0) for j in blocked[: self._block_ran]}

    def record(self, job: J, piece: Piece) -> None:
        assert job.slot
        job.slot.tokens += job.tokens[piece.start : piece.end]
        job.suspect = False
        if piece.end in job.marks:
            job.marks.remove(piece.end)
            self.cache.checkpoint(job.slot)

    def _start(self, job: J) -> bool:
        """Give the job a slot with its longest known prefix, unless a longer one is on its way."""
        if job.leader and job.leader[0].slot and job.leader[0].evaluated < job.leader[1]:
            return False
        source, length, common = self.cache.match(job.tokens, job.need, job.scope)
        job.leader, longest = None, length + WORTH_WAITING - 1
        for other in self.active:
            if other.slot and other.scope == job.scope:
                shared = min(job.need, common_length(other.tokens, job.tokens))
                if shared > max(longest, other.evaluated):
                    job.leader, longest = (other, shared), shared
        if job.leader:
            if self.cache.pool.forgets:
                job.leader[0].marks.add(longest)
            return False
        job.slot = self.cache.take(source, length, job.scope, job.scratch)
        if not job.slot:
            return False
        job.reused = job.evaluated
        if self.cache.pool.forgets:
            job.marks = {
                at
                for at in (job.need, job.need - TAIL, common * (common >= WORTH_WAITING))
                if at > job.reused
            }
        return True
