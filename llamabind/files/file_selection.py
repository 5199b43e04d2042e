"""Chooses the model and its projector among a repository's GGUF files, by their names.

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
_ANY_TAG = re.compile(
    r"(?<![a-z0-9])(?:[it]?q|b?f|[a-z]*fp)\d+(?:_[a-z0-9]{1,3})*(?![a-z0-9])|-\d+-of-\d+"
)
# Words in a file's name that do not identify the model.
_FILLER = {"mmproj", "projector", "model", "text", "ggml", "gguf", "ud", "i1", "imat", "mtp"}


def is_hidden(file: str) -> bool:
    """Whether it is one of macOS's `._` companions, or in a hidden folder such as a trash can."""
    *folders, name = file.split("/")
    return name.startswith("._") or any(folder.startswith(".") for folder in folders)


def ggufs(files: Iterable[str]) -> list[str]:
    """List the GGUF files. A split model is listed once, as its first shard."""
    found = (file for file in files if file.lower().endswith(".gguf") and not is_hidden(file))
    return sorted({shard_names(file)[0] for file in found})


def models(files: Iterable[str]) -> list[str]:
    listed = [file for file in ggufs(files) if "mmproj" not in file.lower()]
    plain = [file for file in listed if not _NO_MODEL.search(PurePosixPath(file).name)]
    # If every name has a word such as "imatrix", the word describes the models themselves.
    return plain or [file for file in listed if _TAG.search(file)]


def matching(files: Iterable[str], selector: str) -> list[str]:
    """The files that `selector` picks. There are several only if a file name is in several folders."""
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
            # If m-Quality exists, the tag "Quality" must not pick m-I-Quality, whose tag is longer.
            if not any(own.startswith(f"{other}-") for other in before.values()):
                return file
    return None


def _tag(file: str) -> tuple[str, int]:
    found = _TAG.search(file)
    return (found[1].upper(), int(found[2])) if found else ("", 16)


def model_name(file: str) -> str:
    """The model's name within a file's name, without the quantization. A generic name gives ""."""
    words = re.findall(r"[^\W_]+", _ANY_TAG.sub(" ", PurePosixPath(file).name.lower()))
    name = " ".join(word for word in words if word not in _FILLER)
    return re.sub(r"(?<=\d) (?=\d)", ".", name).replace(" ", "")  # 1.5B is not 15B


def projector(
    files: list[str],
    model: str,
    is_cached: Callable[[str], bool],
    *,
    is_repository: bool = True,
    may_be_for_others: Callable[[str, list[str]], bool] = lambda generic, others: False,
) -> str | None:
    """The model's own projector, if the names show which that is.

    Args:
        is_cached: Tests a file. A downloaded projector is preferred to a closer quantization.
        is_repository: The files belong together, so their only projector may have any name.
        may_be_for_others: Tests whether a generically named projector may be for one of the other models.
    """
    path, (tag, bits), name = PurePosixPath(model), _tag(model), model_name(model)
    elsewhere = {PurePosixPath(file).parent for file in models(files)} - set(path.parents)
    found = [f for f in ggufs(files) if "mmproj" in f.lower()]
    found = [f for f in found if PurePosixPath(f).parent not in elsewhere]
    named = set(map(model_name, found)) - {""}
    others = [file for file in models(files) if model_name(file) != name]
    unclaimed = named - set(map(model_name, others))

    def is_usable(file: str) -> bool:
        if its_name := model_name(file):
            return its_name == name or (is_repository and unclaimed == {its_name})
        folder = PurePosixPath(file).parent
        near = [other for other in others if folder in PurePosixPath(other).parents]
        return not may_be_for_others(
            file, [other for other in near if model_name(other) not in named]
        )

    def rank(file: str) -> tuple[object, ...]:
        own, its_name = PurePosixPath(file), model_name(file)
        depth = len(own.parts) if own.parent in path.parents else 0
        its_tag, its_bits = _tag(file)
        naming = own.name != f"mmproj-{path.name}", its_name != name, bool(its_name)
        closeness = its_tag != tag, abs(its_bits - bits), its_tag != "F16"
        return -depth, *naming, not is_cached(file), *closeness

    return next(filter(is_usable, sorted(found, key=rank)), None)
