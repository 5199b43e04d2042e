"""`Reranker`."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from llamabind import checks
from llamabind.backend.escaping import Escaper
from llamabind.core.model import Model
from llamabind.docstrings import also_takes
from llamabind.embed.cross_encoder import CrossEncoder
from llamabind.errors import ModelLoadError
from llamabind.keyword_hints import with_hints
from llamabind.runtime.lifetime import keeps_open


@also_takes(Model)
@with_hints
class Reranker(CrossEncoder):
    """Scores how well documents answer a query. It is thread-safe.

    Args:
        model_or_source: A `Model`, or a path or hub name to load one from. In the second case, the
            reranker also takes `Model`'s keywords, and closes the model when it is closed.
        threads: The number of CPU threads. The default is one for each available physical core.
        max_tokens: Truncate every input to this many tokens. It replaces the checkpoint's limit.
    """

    def _read_head(self) -> None:
        super()._read_head()
        if self._n_labels > 2:
            raise ModelLoadError(
                f"{self._model.path.name} classifies into {self._n_labels} labels, so it is not a "
                "reranker. Use Classifier."
            )
        self._template = self._weights.metadata.get("tokenizer.chat_template.rerank")
        self._escaper = Escaper(self._weights.vocab) if self._template else None

    @keeps_open
    def score(
        self,
        query: str,
        documents: str | Iterable[str],
        *,
        normalize: bool | None = None,
        truncate: bool | None = None,
        progress: bool | None = False,
    ) -> NDArray[np.float32]:
        """Return a score for each of `documents`. A higher score means more relevant to `query`.

        Args:
            normalize: True gives scores from 0 to 1, through a sigmoid, and False gives logits. The
                default is True only if the checkpoint's `activation_fn` is a sigmoid.
            truncate: Truncate a document that is too long, instead of raising an error.
                The default is True only if the object was created with `max_tokens`.
            progress: True shows a progress bar, and None shows one only on a terminal.
        """
        checks.utf8("query", query)
        truncate = self._truncates(truncate)
        if normalize is None:
            normalize = bool(self._setting("sigmoid"))
        checks.flag("normalize", normalize)
        opening, closing = self._frame(query)
        room = self._max_tokens - len(opening) - len(closing)
        if room < 1:
            raise self._too_long("The query", len(opening) + len(closing), can_truncate=False)
        sequences = []
        for index, document in enumerate(self._texts("documents", documents)):
            tokens = self._pair(query, document, opening, closing)
            if len(tokens) > self._max_tokens:
                if not truncate:
                    raise self._too_long(
                        f"With the query, the document at index {index}", len(tokens)
                    )
                tokens = self._cut_between(tokens, len(opening), len(closing))
            sequences.append(tokens)
        rows = self._logits(sequences, [len(opening)] * len(sequences), progress)
        logits = self._log_odds(rows)
        return np.exp(-np.logaddexp(0, -logits)) if normalize else logits

    def _log_odds(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        if self._n_labels == 1:
            return rows[:, 0]
        if self._weights.key("classifier.output_labels", ("",))[:1] == ("yes",):
            # llama.cpp has already applied a softmax to these.
            rows = np.log(np.maximum(rows[:, ::-1], 1e-38))
        return np.asarray(rows[:, 1] - rows[:, 0])

    def _frame(self, query: str) -> tuple[list[int], list[int]]:
        """The tokens before and after a document."""
        if self._template:
            before, _, after = self._template.partition("{document}")
            return self._fill(before, query, ""), self._fill(after, query, "")
        vocab = self._weights.vocab
        return self._tokenize(query) + vocab.second_separator, vocab.closing

    def _pair(self, query: str, document: str, opening: list[int], closing: list[int]) -> list[int]:
        if self._template:
            return self._fill(self._template, query, document)
        return opening + self._tokenize(document, False) + closing

    def _fill(self, template: str, query: str, document: str) -> list[int]:
        assert self._escaper
        values = {"{query}": query, "{document}": document}
        pieces = re.split(r"(\{query\}|\{document\})", template)
        return self._escaper.tokenize(
            [(piece in values, values.get(piece, piece)) for piece in pieces]
        )
