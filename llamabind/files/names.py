"""Parses the ways to name a model on the hub: repository names, tags and links."""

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
    """A repository, and a selector within it: a quantization, a file, a folder or ""."""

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
    if file.endswith((".safetensors", ".json", ".md")):  # such a link means the whole model
        file = ""
    selector = file if is_file or not tag or tag == "latest" else tag
    revision = found["revision"] or found["at"]
    # Every link says "main", which should not cause a request to the hub on every load.
    revision = None if revision in (None, "main") else unquote(revision)
    return HubName(found["repository"], selector, revision, bool(host))
