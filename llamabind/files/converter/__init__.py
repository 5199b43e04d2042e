"""Converts safetensors to GGUF without torch. Each model family has its own module."""

from pathlib import Path

from llamabind.errors import Error, ModelLoadError
from llamabind.files.converter import bert, llama, sentence_config, smolvlm
from llamabind.files.converter.checkpoint import Checkpoint
from llamabind.files.converter.output import GgufOutput
from llamabind.files.progress import ProgressOption
from llamabind.files.repository import ModelFolder

ARCHITECTURES = {
    name: family.describe for family in (llama, bert, smolvlm) for name in family.ARCHITECTURES
}


def write_gguf(
    repository: ModelFolder,
    weights: list[str],
    path: Path,
    kind: str | None,
    progress: ProgressOption,
    projector: bool = False,
) -> None:
    """Write matrices as `kind`, or with None in the type they already have."""
    try:
        checkpoint = Checkpoint(repository, weights)
        settings = sentence_config.settings(checkpoint)
        if checkpoint.architecture not in ARCHITECTURES:
            raise checkpoint.unknown(
                f"its architecture is {checkpoint.architecture}, and llamabind itself converts only "
                + ", ".join(ARCHITECTURES)
            )
        describe = (
            smolvlm.describe_projector if projector else ARCHITECTURES[checkpoint.architecture]
        )
        output: GgufOutput = describe(checkpoint)
        sentence_config.add_settings(output.writer, settings)
        output.write(path, kind, progress)
    except (Error, OSError):
        raise
    except Exception as error:  # the JSON files come from outside, and can be malformed in any way
        raise ModelLoadError(
            f"{repository.name} has a malformed config, tokenizer or tensor "
            f"({type(error).__name__}: {error}). Download it again, or use a GGUF of it."
        ) from error
