"""`Batch`: the tokens for one call of `Context.decode`."""

from collections.abc import Iterable
from typing import Literal

from llamabind import checks
from llamabind.errors import InvalidInputError


class Batch:
    """Tokens for several sequences, to evaluate in one `Context.decode`. It needs no closing."""

    def __init__(self) -> None:
        self._parts: list[tuple[int, list[int], int]] = []  # sequence, tokens, outputs
        self._n_outputs = 0

    def add(
        self,
        tokens: Iterable[int],
        *,
        seq: int = 0,
        logits: Literal["last", "all", "none"] = "last",
    ) -> list[int]:
        """Append `tokens` to sequence `seq`. Returns the indices for `ctx.logits` and `ctx.sample`.

        Args:
            logits: Which of the tokens give logits: "last", "all" or "none".
        """
        ids, seq = checks.tokens(tokens), checks.integer("seq", seq)
        outputs = {"last": 1, "all": len(ids), "none": 0}
        n_outputs = outputs[checks.choice("logits", logits, outputs)]
        if not ids:
            raise InvalidInputError("There are no tokens to decode. Give at least one.")
        self._parts.append((seq, ids, n_outputs))
        self._n_outputs += n_outputs
        return list(range(self._n_outputs - n_outputs, self._n_outputs))

    def clear(self) -> None:
        """Remove all tokens, so that the batch can be filled again."""
        self._parts, self._n_outputs = [], 0

    def __len__(self) -> int:
        return sum(len(tokens) for _, tokens, _ in self._parts)
