"""The ways in which people spell a model on the hub. Pure logic."""

import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

_PART = r"\w[\w.-]{0,95}"
_HOST = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://(?:models/)?|hf:", re.I)
_NAME = re.compile(
    rf"(?P<repository>{_PART}(?:/{_PART})?)(?:@(?P<at>[^/:]+))?"
    r"(?:/(?:tree|blob|resolve|raw)/(?P<revision>refs/pr/\d+|[^/:]+))?"
    r"(?:/(?P<file>[^:]+))?(?::(?P<tag>.*))?",
    re.A,
)


class HubName(NamedTuple):
    """A repository, and what to take from it: a quantization, a file, a folder or nothing."""

    repository: str
    selector: str
    revision: str | None
    is_link: bool  # whether it names the hub, and so cannot be a path


def parse(text: str) -> HubName | None:
    text, query = text.strip(), ""
    if host := _HOST.match(text):
        text, _, query = text[host.end() :].partition("#")[0].partition("?")
    found = _NAME.fullmatch(text.rstrip("/"))
    if not found:
        return None
    [shown, *_] = parse_qs(query).get("show_file_info", [""])
    file, tag = unquote(found["file"] or shown), found["tag"] or ""
    is_file = file.lower().endswith(".gguf")
    if file and not (host or is_file):
        return None
    if not (host or file or tag) and found["repository"].lower().endswith(".gguf"):
        return None
    if file.endswith((".safetensors", ".json", ".md")):  # a page of the model, not a choice in it
        file = ""
    selector = file if is_file or not tag or tag == "latest" else tag
    revision = found["revision"] or found["at"]
    # Every link says "main", and that is no wish to ask the hub at each start.
    revision = None if revision in (None, "main") else unquote(revision)
    return HubName(found["repository"], selector, revision, bool(host))
