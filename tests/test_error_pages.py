"""The manual's pages about errors agree with the source."""

import ast
import re
from pathlib import Path

import llamabind as lb

ROOT = Path(__file__).parent.parent


def test_the_drawn_tree_is_the_exported_exceptions_with_their_bases():
    page = (ROOT / "docs/errors.md").read_text(encoding="utf-8")
    drawn, ancestors = {}, ["Exception"]
    for line in page.split("```")[1].strip().splitlines():
        indent, name, also = re.fullmatch(r"(\W*)(\w+)(?: \(also a (\w+)\))?", line).groups()
        del ancestors[len(indent) // 4 + 1 :]
        drawn[name] = [ancestors[-1], also] if also else [ancestors[-1]]
        ancestors.append(name)
    exported = {
        name: [base.__name__ for base in thing.__bases__]
        for name in lb.__all__
        if isinstance(thing := getattr(lb, name), type) and issubclass(thing, BaseException)
    }
    assert drawn == exported
    advice = page.split("## What to do about each")[1].split("\n## ")[0]
    assert {"Error", *re.findall(r"^\| `(\w+)` \|", advice, re.M)} == set(exported)


def test_each_message_in_troubleshooting_occurs_in_the_source():
    texts = [
        path.read_text(encoding="utf-8")
        for pattern in ("native/*.cpp", "cmake/*.cmake")
        for path in ROOT.glob(pattern)
    ]
    for path in Path(lb.__file__).parent.rglob("*.py"):  # parsing joins a message that spans lines
        nodes = ast.walk(ast.parse(path.read_bytes()))
        texts += [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    page = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
    quotes = re.findall(r"`(.+?)`", "".join(re.findall(r"^\| (`.+?) \|", page, re.M)))
    assert quotes
    assert [quote for quote in quotes if not any(quote in text for text in texts)] == []
