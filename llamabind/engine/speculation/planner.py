"""How long a draft should be, from measured step costs and acceptance. Pure logic.

The cost of extra tokens depends on the kernel: a step with two tokens can cost barely more than a
step with one, or over twice as much. So the best choice is often not to draft at all.
"""

import bisect
from collections.abc import Hashable, Mapping

LENGTHS = (1, 3, 7, 15, 31)
_MARGIN = 1.05  # a draft's expected throughput must beat a plain step's by this factor
_PRIOR = 0.85  # the acceptance rate that is assumed before any is measured
_SMOOTHING = 0.2  # the weight of each new measurement


class Costs:
    """Seconds for a step, by its number of tokens."""

    def __init__(self) -> None:
        self._points: dict[int, tuple[float, float]] = {}  # size and seconds, for each power of two

    def record(self, size: int, seconds: float) -> None:
        old = self._points.get(key := (size - 1).bit_length(), (size, seconds))
        # A step is slow by accident far more often than fast.
        weight = _SMOOTHING if seconds > old[1] else 2 * _SMOOTHING
        self._points[key] = old[0] + weight * (size - old[0]), old[1] + weight * (seconds - old[1])

    def __call__(self, size: int) -> float:
        """Beyond what was measured it guesses low, so that larger steps get tried."""
        points = sorted(self._points.values())
        index = bisect.bisect_left(points, (size, 0))
        if not 0 < index < len(points):
            near, seconds = points[min(index, len(points) - 1)] if points else (1, 1)
            return float(seconds * (size / near) ** 0.5)
        (x0, y0), (x1, y1) = points[index - 1], points[index]
        return y0 + (y1 - y0) * (size - x0) / (x1 - x0)


class DraftPlanner:
    """Chooses the length of each draft."""

    def __init__(self, priors: Mapping[Hashable, float] | None = None) -> None:
        """`priors` has the acceptance to expect at first, for the kinds that deserve less trust."""
        self.costs, self._priors = Costs(), priors or {}
        self._counts: dict[Hashable, tuple[float, float]] = {}  # accepted and offered

    def _rate(self, kind: Hashable, place: str) -> float:
        accepted, offered = self._counts.get((kind, place), (0, 0))
        return (accepted + 2 * self._priors.get(kind, _PRIOR)) / (offered + 2)

    def _note(self, key: Hashable, accepted: int, offered: int) -> None:
        old = self._counts.get(key, (0, 0))
        self._counts[key] = 0.9 * old[0] + accepted, 0.9 * old[1] + offered

    def record(self, kind: Hashable, offered: int, accepted: int) -> None:
        """`kind` groups drafts that are about equally trustworthy."""
        self._note((kind, "first"), min(accepted, 1), 1)
        if accepted and offered > 1:
            self._note((kind, "rest"), accepted - 1, min(accepted, offered - 1))

    def age(self) -> None:
        """Forget slowly, so that drafting is tried again after it was found slower."""
        self._counts = {key: (0.998 * a, 0.998 * o) for key, (a, o) in self._counts.items()}

    def length(
        self, kind: Hashable, limit: int, size: int, expected: float, per_token: float
    ) -> tuple[int, float]:
        """The best length, and the tokens it should gain, for a step that so far has `size` tokens
        and should yield `expected`. `per_token` is the seconds that drafting itself takes."""
        first, rest = self._rate(kind, "first"), self._rate(kind, "rest")
        best, best_rate = (0, 0.0), _MARGIN * expected / self.costs(size)
        for length in sorted({min(length, limit) for length in LENGTHS} - {0}):
            gain = first * (1 - rest**length) / (1 - rest)
            rate = (expected + gain) / (self.costs(size + length) + per_token * length)
            if rate > best_rate:
                best, best_rate = (length, gain), rate
        return best
