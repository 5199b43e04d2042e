"""The base of `Reranker` and `Classifier`: a classification head that turns a text or a pair into logits."""

import math

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from llamabind.backend.pooling import Pooling, width_of
from llamabind.backend.weights import Kind
from llamabind.core.loading import LoadOptions
from llamabind.core.model import Model
from llamabind.embed.encoder import Encoder
from llamabind.errors import ModelLoadError
from llamabind.files.source import Source
from llamabind.keyword_hints import explained


class CrossEncoder(Encoder):
    """An encoder with a classification head."""

    @explained(LoadOptions)
    def __init__(
        self,
        model_or_source: Model | Source,
        *,
        threads: int | None = None,
        max_tokens: int | None = None,
        **load: Unpack[LoadOptions],
    ) -> None:
        self._open(model_or_source, threads, max_tokens, load).build(self._read_head)

    def _read_head(self) -> None:
        weights = self._weights
        is_encoder = weights.key("attention.causal") is False
        if not (is_encoder and weights.key("classifier.output_labels")) or weights.vocab_only:
            weights.require(Kind.RERANKER)
        self._n_labels = width_of(weights, Pooling.RANK)
        needed = ["cls.weight"] if is_encoder else []
        # In a single-layer head, such as Jina's, cls.weight already has a row for each label.
        _, first = weights.tensors.get("cls.weight", (None, None))
        if not (is_encoder and first and math.prod(first.shape[1:]) == self._n_labels):
            needed.append("cls.output.weight")
        if missing := [name for name in needed if name not in weights.tensors]:
            raise ModelLoadError(
                f"{self._model.path.name} lacks {missing[0]} of the classification head, so its scores "
                "would be wrong. Use a checkpoint that has classifier.weight, and load its safetensors "
                "by name or convert them with `llamabind convert`."
            )
        self._segment = self._second_segment()
        # Only DistilBERT is a BERT without token types. Its head has a ReLU, which llama.cpp lacks.
        is_bert = weights.metadata.get("general.architecture") == "bert"
        self._relu_head = []
        if is_bert and "token_types.weight" not in weights.tensors:
            names = ("cls.weight", "cls.bias", "cls.output.weight", "cls.output.bias")
            self._relu_head = [self._tensor(name) for name in names]
        self._use_pooling(Pooling.CLS if self._relu_head else Pooling.RANK)

    def _tensor(self, name: str) -> NDArray[np.float32]:
        import gguf

        if name not in self._weights.tensors:
            raise ModelLoadError(f"{self._model.path.name} lacks {name}. Convert it again.")
        header, tensor = self._weights.tensors[name]
        data = np.fromfile(header.path, np.uint8, tensor.size, offset=tensor.offset)
        values = gguf.dequantize(data, gguf.GGMLQuantizationType[tensor.type])
        return np.asarray(values.reshape(-1, tensor.shape[0]), np.float32)

    def _second_segment(self) -> NDArray[np.float32] | None:
        """What to add to the second text's embeddings, since llama.cpp gives every token type 0."""
        if "token_types.weight" not in self._weights.tensors:
            return None
        types = self._tensor("token_types.weight")
        return types[1] - types[0] if len(types) > 1 else None

    def _logits(
        self, sequences: list[list[int]], second_starts: list[int], progress: bool | None
    ) -> NDArray[np.float32]:
        """`second_starts` has the index in each sequence at which its second text begins."""
        rows = self._run(sequences, progress, self._segment, second_starts)
        if not self._relu_head:
            return rows
        dense, dense_bias, output, output_bias = self._relu_head
        return np.asarray(np.maximum(rows @ dense.T + dense_bias, 0) @ output.T + output_bias)
