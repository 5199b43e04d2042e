"""`Reranker`."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from llamabind import checks
from llamabind.backend.escaping import Escaper
from llamabind.backend.pooling import Pooling
from llamabind.backend.weights import Kind
from llamabind.core.loading import LoadOptions
from llamabind.core.model import Model
from llamabind.docstrings import also_takes
from llamabind.embed.encoder import Encoder
from llamabind.errors import ModelLoadError
from llamabind.files.source import Source
from llamabind.runtime.lifetime import keeps_open


@also_takes(Model)
class Reranker(Encoder):
    """Scores how well documents answer a query. It is safe from any thread.

    Args:
        model_or_source: A `Model`, or the source of one, which it then loads and closes. With a
            source it takes `Model`'s keywords too.
        threads: CPU threads. The default is the physical cores that the process may use.
    """

    def __init__(
        self,
        model_or_source: Model | Source,
        *,
        threads: int | None = None,
        **load: Unpack[LoadOptions],
    ) -> None:
        self._open(model_or_source, threads, load).build(self._read_head)

    def _read_head(self) -> None:
        weights = self._weights
        self._template = weights.metadata.get("tokenizer.chat_template.rerank")
        self._check_head()
        self._use_pooling(Pooling.RANK)
        if self._width > 2:
            raise ModelLoadError(
                f"{self._model.path.name} classifies into {self._width} labels, so it is no reranker."
            )
        self._escaper = Escaper(weights.vocab) if self._template else None
        self._segment = self._second_segment()

    def _check_head(self) -> None:
        weights = self._weights
        encoder = weights.key("attention.causal") is False
        if not (encoder and weights.key("classifier.output_labels")) or weights.vocab_only:
            weights.require(Kind.RERANKER)
        needed = "cls.weight" if encoder else "cls.output.weight"
        if needed not in weights.tensors:
            raise ModelLoadError(
                f"{self._model.path.name} lacks the ranking head's {needed}, and its scores would be "
                "wrong. Load the original safetensors by name, or convert them with `llamabind convert`."
            )

    def _second_segment(self) -> NDArray[np.float32] | None:
        """llama.cpp gives every token the first segment's type, so the document gets the difference."""
        header, tensor = self._weights.tensors.get("token_types.weight", (None, None))
        if not header or not tensor or len(tensor.shape) < 2:
            return None
        if tensor.type != "F32":
            raise ModelLoadError(
                f"{header.path.name} has token types in {tensor.type}. Convert it again."
            )
        first, second = np.fromfile(
            header.path, np.float32, 2 * tensor.shape[0], offset=tensor.offset
        ).reshape(2, -1)
        return np.asarray(second - first)

    @keeps_open
    def score(
        self,
        query: str,
        documents: str | Iterable[str],
        *,
        truncate: bool = False,
        progress: bool | None = False,
    ) -> NDArray[np.float32]:
        """A logit for each of `documents`, in order. Higher is more relevant to `query`.

        Args:
            truncate: Cut a document that is too long, where it would raise.
            progress: Show a bar; None shows one on a terminal.
        """
        checks.utf8("query", query)
        checks.flag("truncate", truncate)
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
                tokens = tokens[: self._max_tokens - len(closing)] + closing
            sequences.append(tokens)
        rows = self._run(sequences, progress, self._segment, len(opening))
        if self._width == 1:
            return rows[:, 0]
        if self._weights.key("classifier.output_labels", ("",))[:1] == ("yes",):
            # llama.cpp has made probabilities of these.
            rows = np.log(np.maximum(rows[:, ::-1], 1e-38))
        return np.asarray(rows[:, 1] - rows[:, 0])

    def _frame(self, query: str) -> tuple[list[int], list[int]]:
        """The tokens before and after a document."""
        if self._template:
            before, _, after = self._template.partition("{document}")
            return self._fill(before, query, ""), self._fill(after, query, "")
        vocab = self._weights.vocab
        return vocab.tokenize(query, True, False) + vocab.second_separator, vocab.closing

    def _pair(self, query: str, document: str, opening: list[int], closing: list[int]) -> list[int]:
        if self._template:
            return self._fill(self._template, query, document)
        return opening + self._weights.vocab.tokenize(document, False, False) + closing

    def _fill(self, template: str, query: str, document: str) -> list[int]:
        assert self._escaper
        values = {"{query}": query, "{document}": document}
        pieces = re.split(r"(\{query\}|\{document\})", template)
        return self._escaper.tokenize(
            [(piece in values, values.get(piece, piece)) for piece in pieces]
        )
