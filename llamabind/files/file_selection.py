"""Which of a repository's GGUF files is the model, and which its projector. Pure logic.

The order of preference is that of llama.cpp's own downloader.
"""

import re
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

from llamabind.files.header import shard_names

_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
_NO_MODEL = re.compile(r"imatrix|mmproj|(?:mtp|dflash|eagle3|dspark)-", re.I)
_BESIDE_A_MODEL = re.compile(r"imatrix|mmproj|^mtp-|(?:dflash|eagle3|dspark)-", re.I)
_TAG = re.compile(r"[-._]((?:I?Q|B?F|[A-Z]*FP)(\d+)\w*)(?:-\d+-of-\d+)?\.gguf$", re.I)


def ggufs(files: Iterable[str]) -> list[str]:
    """Each one once, by its first shard."""
    return sorted({shard_names(file)[0] for file in files if file.lower().endswith(".gguf")})


def models(files: Iterable[str]) -> list[str]:
    listed = [file for file in ggufs(files) if "mmproj" not in file.lower()]
    plain = [file for file in listed if not _NO_MODEL.search(PurePosixPath(file).name)]
    # Where every name has such a word, it describes the models.
    return plain or [file for file in listed if _TAG.search(file)]


def matching(files: Iterable[str], selector: str) -> list[str]:
    """Several only for a file's name that is in several folders."""
    if selector.lower().endswith(".gguf"):
        wanted, listed = shard_names(selector)[0], ggufs(files)
        return [wanted] if wanted in listed else [f for f in listed if f.endswith(f"/{wanted}")]
    files = list(files)
    candidates = models(files)
    for tag in [selector] if selector else _DEFAULT_TAGS:
        if found := _with_tag(candidates, tag):
            return [found]
    if not selector:
        return candidates[:1]
    # Within a name, such a word can describe a whole model, as in m-mtp-Q6_K.
    others = [file for file in ggufs(files) if not _BESIDE_A_MODEL.search(PurePosixPath(file).name)]
    return [found] if (found := _with_tag(others, selector)) else []


def _with_tag(files: list[str], tag: str) -> str | None:
    for pattern in (r"(?:^|[-./]){}[.-]", r"(?<![a-z0-9]){}(?![a-z0-9_])"):
        word = re.compile(pattern.format(re.escape(tag)), re.I)
        before = {file: file[: found.start()] for file in files if (found := word.search(file))}
        for file, own in before.items():
            # Beside m-Quality, the tag of m-I-Quality is a longer one.
            if not any(own.startswith(f"{other}-") for other in before.values()):
                return file
    return None


def _tag(file: str) -> tuple[str, int]:
    found = _TAG.search(file)
    return (found[1].upper(), int(found[2])) if found else ("", 16)


def projector(files: list[str], model: str, is_at_hand: Callable[[str], bool]) -> str | None:
    """One that is already downloaded comes before a closer quantization."""
    path, (tag, bits) = PurePosixPath(model), _tag(model)
    others = {PurePosixPath(file).parent for file in models(files)} - set(path.parents)

    def rank(file: str) -> tuple[object, ...]:
        own = PurePosixPath(file)
        depth = len(own.parts) if own.parent in path.parents else 0
        its_tag, its_bits = _tag(file)
        is_named_after = own.name == f"mmproj-{path.name}"
        closeness = its_tag != tag, abs(its_bits - bits), its_tag != "F16"
        return -depth, not is_named_after, not is_at_hand(file), *closeness

    found = [f for f in ggufs(files) if "mmproj" in f.lower()]
    return min((f for f in found if PurePosixPath(f).parent not in others), key=rank, default=None)


def may_belong(projector_name: str, model_name: str) -> bool:
    """In a folder of many models: whether a projector's name is generic, or has this model's."""

    def stem(name: str) -> str:
        bare = _TAG.sub("", name).lower().removesuffix(".gguf")
        return re.sub(r"[-._]?mmproj[-._]?", "", bare)

    return stem(projector_name) in ("", "model") or stem(model_name).startswith(
        stem(projector_name)
    )
