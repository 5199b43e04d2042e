"""Report what another llama.cpp changes for us, and make it the pin.

Usage: python cmake/move_pin.py REF. With a checkout's folder in place of REF, it only reports.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import cffi
from fetch_source import PIN, fetch, git
from generate_ffi import declarations

HERE = Path(__file__).parent
PINNED = HERE.parent / "vendor" / "llama.cpp"
REPORT = HERE.parent / "build" / "pin-report.md"


def c_api(source: Path) -> dict[str, str]:
    """Each name, with its declaration's text."""
    with tempfile.TemporaryDirectory() as folder:
        for pattern in (
            "include/llama.h",
            "ggml/include/*.h",
            "tools/mtmd/mtmd.h",
            "tools/mtmd/mtmd-helper.h",
        ):
            for header in source.glob(pattern):
                shutil.copy(header, folder)
        Path(folder, "llamabind.h").touch()
        code = declarations(Path(folder))
    cffi.FFI().cdef(code, override=True)  # the build would fail here too
    found = dict(re.findall(r"(?m)^#define (\w+) (.*)$", code))
    code = " ".join(re.sub(r"(?m)^#.*$", "", code).split())
    for kind, name, body in re.findall(
        r"\b(enum|struct|union) (\w+) ?\{((?:[^{}]|\{[^{}]*\})*)\}", code
    ):
        found[f"{kind} {name}"] = body.strip()
        if kind == "enum":
            found |= dict.fromkeys(re.findall(r"(?:^|,) ?([A-Z]\w+)", body), "")
    for statement in re.sub(r"\{(?:[^{}]|\{[^{}]*\})*\}", "", code).split(";"):
        if named := re.search(r"\( ?\* ?(\w+)\)|(\w+) ?\(", statement):
            found[named[1] or named[2]] = statement.strip()
    return found


def architectures(source: Path) -> set[str]:
    return set(
        re.findall(
            r'\{ LLM_ARCH_\w+, +"([^"]+)" *\}', (source / "src/llama-arch.cpp").read_text("utf-8")
        )
    )


def watched_changes(old: Path, new: Path) -> list[str]:
    """For each assumption, upstream's changes to the functions that hold its text."""
    lines = []
    for entry in json.loads((HERE / "assumptions.json").read_text()):
        before, after = old / entry["upstream"], new / entry["upstream"]
        title = f"### {entry['ours']}: `{entry['text']}` in {entry['upstream']}"
        if not after.exists() or entry["text"] not in after.read_text("utf-8"):
            lines += [title, "", f"**It is gone.** We assume: {entry['assumes']}.", ""]
            continue
        command = ["git", "diff", "--no-index", "--no-color", "--function-context", before, after]
        diff = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8").stdout
        if hunks := [hunk for hunk in re.split(r"(?m)^(?=@@)", diff)[1:] if entry["text"] in hunk]:
            lines += [
                title,
                "",
                f"We assume: {entry['assumes']}.",
                "",
                "```diff",
                *hunks,
                "```",
                "",
            ]
    return lines


def report(old: Path, new: Path) -> str:
    before, after = c_api(old), c_api(new)
    added = after.keys() - before.keys()
    sections = {
        "Removed names": before.keys() - after.keys(),
        "Changed names": {n for n in before.keys() & after.keys() if before[n] != after[n]},
        "New names": added,
        "New samplers": {name for name in added if name.startswith("llama_sampler_init_")},
        "New architectures": architectures(new) - architectures(old),
    }
    lines = ["# What this llama.cpp changes", ""]
    for title, names in sections.items():
        lines += [f"## {title}", "", *([f"- `{name}`" for name in sorted(names)] or ["None."]), ""]
    return "\n".join(
        [
            *lines,
            "## Upstream code that we depend on",
            "",
            *(watched_changes(old, new) or ["None changed."]),
        ]
    )


def move(ref: str) -> str:
    with tempfile.TemporaryDirectory(dir=REPORT.parent) as scratch:
        fetch(new := Path(scratch, "llama.cpp"), ref)
        text = report(PINNED, new)
        commit = subprocess.check_output(["git", "-C", new, "rev-parse", "HEAD"], text=True).strip()
        git(PINNED, "fetch", "--quiet", "--depth=1", str(new), "HEAD")
    git(PINNED, "checkout", "--quiet", "--detach", commit)
    (HERE / "pin.json").write_text(json.dumps(PIN | {"commit": commit}, indent=2) + "\n")
    git(HERE.parent, "update-index", "--cacheinfo", f"160000,{commit},vendor/llama.cpp")
    return text


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Name a tag, branch or full commit id of llama.cpp: make move-pin REF=...")
    REPORT.parent.mkdir(exist_ok=True)
    target = Path(sys.argv[1])
    REPORT.write_text(report(PINNED, target) if target.is_dir() else move(sys.argv[1]), "utf-8")
    print(f"The report is {REPORT}")
