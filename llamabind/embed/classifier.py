"""`Classifier`."""

from collections.abc import Iterable, Sequence

import numpy as np

from llamabind import checks
from llamabind.core.model import Model
from llamabind.docstrings import also_takes
from llamabind.embed.cross_encoder import CrossEncoder
from llamabind.errors import ModelLoadError
from llamabind.keyword_hints import with_hints
from llamabind.runtime.lifetime import keeps_open


@also_takes(Model)
@with_hints
class Classifier(CrossEncoder):
    """Returns each label's probability for texts or pairs of texts. It is thread-safe.

    Args:
        model_or_source: A `Model`, or a path or hub name to load one from. In the second case, the
            classifier also takes `Model`'s keywords, and closes the model when it is closed.
        threads: The number of CPU threads. The default is one for each available physical core.
        max_tokens: Truncate every input to this many tokens. It replaces the checkpoint's limit.
    """

    def _read_head(self) -> None:
        super()._read_head()
        weights, name = self._weights, self._model.path.name
        problem = self._setting("problem_type")
        if weights.key("attention.causal") is not False or problem == "regression":
            raise ModelLoadError(f"{name} gives scores, not probabilities of labels. Use Reranker.")
        labels = self._setting("labels") or weights.key("classifier.output_labels", ("LABEL_0",))
        self._labels = [str(label) for label in labels]
        if len(set(self._labels)) != self._n_labels:
            raise ModelLoadError(
                f"{name} has {self._n_labels} outputs and {len(set(self._labels))} different labels. "
                "Give each output its own label in config.json (at most 1,024), and convert it again."
            )
        self._is_exclusive = self._n_labels > 1 and problem != "multi_label_classification"

    @keeps_open
    def predict(
        self,
        texts: str | Iterable[str | Sequence[str]],
        *,
        normalize: bool = True,
        truncate: bool | None = None,
        max_tokens: int | None = None,
        progress: bool | None = False,
    ) -> list[dict[str, float]]:
        """Return a dict of label to probability for each of `texts`. An item is a text or a pair.

        Args:
            normalize: If False, return each label's logit instead of its probability.
            truncate: Truncate an item that is too long, instead of raising an error. In a pair, the
                longer text is truncated first.
                The default is True only if the object was created with `max_tokens`.
            max_tokens: Truncate every item to this many tokens, at most the classifier's own limit.
            progress: True shows a progress bar, and None shows one only on a terminal.
        """
        checks.flag("normalize", normalize)
        truncate, limit = self._truncates(truncate), self._max_tokens
        if max_tokens is not None:
            least = len(self._tokenize("")) + 1
            truncate, limit = True, checks.integer("max_tokens", max_tokens, least, limit)
        items = [texts] if isinstance(texts, str) else checks.items("texts", texts, "strings")
        segments = [
            self._segments(index, item, truncate, limit) for index, item in enumerate(items)
        ]
        sequences = [first + second for first, second in segments]
        logits = self._logits(sequences, [len(first) for first, _ in segments], progress)
        total = (
            np.logaddexp.reduce(logits, 1)[:, None]
            if self._is_exclusive
            else np.logaddexp(0, logits)
        )
        rows = np.exp(logits - total) if normalize else logits
        return [dict(zip(self._labels, row, strict=True)) for row in rows.tolist()]

    def _segments(
        self, index: int, item: object, truncate: bool, limit: int
    ) -> tuple[list[int], list[int]]:
        """Tokenize an item into its two segments, including the special tokens."""
        what, vocab = f"The text at index {index}", self._weights.vocab
        is_pair = isinstance(item, tuple | list | np.ndarray) and len(item) == 2
        texts = checks.items(what, item, "strings") if is_pair else [item, ""]
        first, second = (self._tokenize(checks.utf8(what, text).decode(), False) for text in texts)
        between = vocab.closing + (vocab.second_separator if is_pair else [])
        closing = vocab.closing if is_pair else []
        room = limit - len(vocab.start + between + closing)
        if (excess := len(first) + len(second) - room) > 0:
            if not truncate:
                raise self._too_long(what, limit + excess)
            shorter, longer = sorted((first, second), key=len)
            shorter[:] = self._cut(shorter, max(room, 0) // 2)
            longer[:] = self._cut(longer, max(room, 0) - len(shorter))
        return vocab.start + first + between, second + closing
