"""`Embedder`."""

import json
from collections.abc import Iterable
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from llamabind import checks
from llamabind.backend.escaping import Escaper
from llamabind.backend.pooling import Pooling, own_pooling
from llamabind.backend.weights import Kind
from llamabind.core.loading import LoadOptions
from llamabind.core.model import Model
from llamabind.docstrings import also_takes
from llamabind.embed import splitting
from llamabind.embed.encoder import Encoder
from llamabind.errors import InvalidInputError, ModelLoadError
from llamabind.files.source import Source
from llamabind.keyword_hints import explained, with_hints
from llamabind.runtime.lifetime import keeps_open


@also_takes(Model)
@with_hints
class Embedder(Encoder):
    """Turns texts into vectors. It is thread-safe.

    Args:
        model_or_source: A `Model`, or a path or hub name to load one from. In the second case, the
            embedder also takes `Model`'s keywords, and closes the model when it is closed.
        threads: The number of CPU threads. The default is one for each available physical core.
        pooling: "mean", "cls" or "last". It overrides the model's pooling, and is required to embed
            with a generative model.
        max_tokens: Truncate every text to this many tokens. It replaces the checkpoint's
            `max_seq_length`.
    """

    @explained(LoadOptions)
    def __init__(
        self,
        model_or_source: Model | Source,
        *,
        threads: int | None = None,
        pooling: Literal["mean", "cls", "last"] | None = None,
        max_tokens: int | None = None,
        **load: Unpack[LoadOptions],
    ) -> None:
        if pooling is not None:
            checks.choice("pooling", pooling, ("mean", "cls", "last"))
        life = self._open(model_or_source, threads, max_tokens, load)
        life.build(lambda: self._choose_pooling(pooling))
        life.build(self._read_prompts)

    def _read_prompts(self) -> None:
        vocab = self._weights.vocab
        try:
            stated = dict(json.loads(self._setting("prompts") or "{}"))
        except (TypeError, ValueError):
            raise ModelLoadError(
                f"The key llamabind.prompts of {self._model.path.name} is damaged. Convert it again."
            ) from None
        # As in sentence-transformers, a model may have a prompt for only queries or only documents.
        self._prompts: dict[str, str] = {"query": "", "document": ""} | stated if stated else {}
        self._prompts_with_controls = {
            prompt
            for prompt in self._prompts.values()
            if vocab.tokenize(prompt, False, True) != vocab.tokenize(prompt, False, False)
        }
        self._escaper = Escaper(vocab) if self._prompts_with_controls else None

    def _choose_pooling(self, pooling: str | None) -> None:
        weights = self._weights
        generator_embeds = pooling and weights.kind is Kind.GENERATOR
        weights.require(Kind.GENERATOR if generator_embeds else Kind.EMBEDDER)
        self._use_pooling(Pooling(pooling) if pooling else own_pooling(weights))
        stated = checks.integer("truncate_dim", self._setting("dimensions") or self._width, 1)
        self._dim = min(stated, self._width)

    @property
    def dim(self) -> int:
        """The number of dimensions in a vector."""
        self._life.check()
        return self._dim

    @property
    def prompts(self) -> dict[str, str]:
        """The checkpoint's prompts. The keys are the names that `prompt_name` accepts."""
        self._life.check()
        return dict(self._prompts)

    @keeps_open
    def count_tokens(
        self, text: str, *, prompt: str | None = None, prompt_name: str | None = None
    ) -> int:
        """Count `text`'s tokens, with the special tokens and its `prompt` or `prompt_name`."""
        checks.utf8("The text", text)
        return len(self._prompted(self._prompt(prompt, prompt_name), text))

    @explained()
    @keeps_open
    def embed(
        self,
        texts: str | Iterable[str],
        *,
        normalize: bool | None = None,
        truncate: bool | None = None,
        progress: bool | None = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> NDArray[np.float32]:
        """Return a matrix with one row for each of `texts`. A single string gives one row.

        Args:
            normalize: Scale each row to unit length. That is the default, unless the checkpoint
                compares unnormalized vectors by dot product or distance.
            truncate: Truncate a text that is longer than `max_tokens`, instead of raising an error.
                The default is True only if the object was created with `max_tokens`.
            progress: True shows a progress bar, and None shows one only on a terminal.
            prompt: A prefix for each text, such as E5's "query: ". The default is the checkpoint's
                default prompt, and "" turns that off.
            prompt_name: The name of one of the checkpoint's `prompts`, to use instead of `prompt`.
            dimensions: Keep only this many leading dimensions, before normalizing. This is meant for
                Matryoshka models, which are trained for it.
        """
        if normalize is None:
            normalize = not self._setting("unnormalized")
        checks.flag("normalize", normalize)
        if dimensions is not None:
            checks.integer("dimensions", dimensions, 1, self._width)
        prompt = self._prompt(prompt, prompt_name)
        sequences = self._sequences(texts, prompt, truncate)
        if prompt and self._setting("pools_without_prompt") and sequences:
            rows = self._pool_after_prompt(prompt, sequences, progress)
        else:
            rows = self._run(sequences, progress)
        rows = np.ascontiguousarray(rows[:, : dimensions or self._dim])
        if normalize:
            rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        return rows

    @keeps_open
    def embed_tokens(
        self,
        texts: str | Iterable[str],
        *,
        truncate: bool | None = None,
        progress: bool | None = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> list[NDArray[np.float32]]:
        """Return the last hidden state of every token in each of `texts`, including special tokens.

        The rows are not normalized. `truncate`, `progress`, `prompt` and `prompt_name` are as for `embed`.
        """
        prompt = self._prompt(prompt, prompt_name)
        return self._states(self._sequences(texts, prompt, truncate), progress)

    @keeps_open
    def split(
        self,
        text: str,
        overlap: int = 0,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> list[str]:
        """Split `text` into chunks that fit the model, between paragraphs, sentences or words if possible.

        Args:
            overlap: The most tokens from the end of a chunk to repeat at the start of the next.
                With no overlap, joining the chunks gives the original text.
            prompt: The prompt that you will pass to `embed`. Each chunk leaves room for it.
            prompt_name: The name of one of the checkpoint's `prompts`, to use instead of `prompt`.
        """
        checks.utf8("text", text)
        prompt = self._prompt(prompt, prompt_name)
        room = self._max_tokens - len(self._prompted(prompt, ""))
        if room < 1:
            raise self._too_long("The prompt", self._max_tokens - room, can_truncate=False)
        checks.integer("overlap", overlap, 0, room // 2)
        return splitting.split(
            text,
            lambda part: len(self._prompted(prompt, part)) <= self._max_tokens,
            (lambda part: len(self._tokenize(part, False)) <= overlap) if overlap else None,
        )

    def _prompt(self, given: str | None, name: str | None) -> str:
        if name is None:
            default = self._setting("prompt") or ""
            return checks.utf8("prompt", default if given is None else given).decode()
        if given is not None:
            raise InvalidInputError("Give prompt or prompt_name, not both.")
        if not self._prompts:
            raise InvalidInputError(
                f"{self._model.path.name} has no named prompts. Leave out prompt_name, and if the "
                "model card gives a prompt, put that before each text."
            )
        return self._prompts[checks.choice("prompt_name", name, self._prompts)]

    def _prompted(self, prompt: str, text: str) -> list[int]:
        """Special tokens are parsed in the checkpoint's own prompts, and are plain text elsewhere."""
        if self._escaper and prompt in self._prompts_with_controls:
            vocab, parts = self._weights.vocab, [(False, prompt), (True, text)]
            return vocab.start + self._escaper.tokenize(parts) + vocab.closing
        return self._tokenize(prompt + text)

    def _pool_after_prompt(
        self, prompt: str, sequences: list[list[int]], progress: bool | None
    ) -> NDArray[np.float32]:
        """Pool only the tokens that follow the prompt, which llama.cpp cannot do."""
        skipped = len(self._prompted(prompt, "")) - len(self._weights.vocab.closing)
        kept = {Pooling.CLS: slice(1), Pooling.LAST: slice(-1, None)}.get(
            self._pooling, slice(None)
        )
        texts = self._states(sequences, progress)
        return np.stack([rows[min(skipped, len(rows) - 1) :][kept].mean(0) for rows in texts])

    def _sequences(self, texts: object, prompt: str, truncate: bool | None) -> list[list[int]]:
        truncate = self._truncates(truncate)
        listed = enumerate(self._texts("texts", texts))
        return [self._tokens(index, prompt, text, truncate) for index, text in listed]

    def _tokens(self, index: int, prompt: str, text: str, truncate: bool) -> list[int]:
        vocab = self._weights.vocab
        tokens = self._prompted(prompt, text)
        if not tokens:
            raise InvalidInputError(
                f"The text at index {index} is empty, which this model cannot embed."
            )
        if len(tokens) <= self._max_tokens:
            return tokens
        if not truncate:
            raise self._too_long(f"The text at index {index}", len(tokens))
        return self._cut_between(tokens, len(vocab.start), len(vocab.closing))
