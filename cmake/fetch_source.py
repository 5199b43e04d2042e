"""Fill an empty folder with the pinned llama.cpp: from upstream, else from the mirror.

Both routes deliver git objects, and the checkout is by commit id, so the result is the same.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path, PurePosixPath

PIN = json.loads(Path(__file__).with_name("pin.json").read_text())


def git(folder: Path, *args: str) -> None:
    # A caller inside a git hook exports GIT_DIR, which would redirect these commands.
    env = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_WORK_TREE")}
    timeouts = ["-c", "http.lowSpeedLimit=1000", "-c", "http.lowSpeedTime=30"]
    # Upstream has paths that pass Windows' 260 characters from inside a temporary folder.
    settings = ["-c", "core.autocrlf=false", "-c", "core.longpaths=true"]
    done = subprocess.run(
        ["git", *timeouts, *settings, "-C", str(folder), *args],
        env={**env, "GIT_TERMINAL_PROMPT": "0"},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        raise RuntimeError(done.stderr.strip())


def from_upstream(repo: Path, ref: str) -> str:
    """Like `from_mirror`, this returns the ref to check out."""
    git(repo, "fetch", "--quiet", "--depth=1", "--", PIN["url"], ref)
    return "FETCH_HEAD"


def from_mirror(repo: Path, ref: str) -> str:
    import unearth

    mirror = PIN["mirror"]
    index = os.environ.get("PIP_INDEX_URL")
    finder = unearth.PackageFinder(index_urls=[index] if index else [], no_binary=[":all:"])
    best = finder.find_best_match(mirror["requirement"]).best
    if best is None:
        raise RuntimeError(f"the package index has no {mirror['requirement']}")
    with tempfile.TemporaryFile() as archive:
        digest = hashlib.sha256()
        with finder.session.get_stream(best.link.normalized) as response:
            for block in response.iter_bytes(1 << 20):
                digest.update(block)
                archive.write(block)
        if digest.hexdigest() != mirror["sha256"]:
            raise RuntimeError(f"{mirror['requirement']} does not have the pinned sha256")
        archive.seek(0)
        with tarfile.open(fileobj=archive) as tar:
            for member in tar:
                # Only the objects: the mirror's hooks and config must not reach git.
                name = member.name.partition(f"/{mirror['git_dir']}/")[2]
                wanted = PurePosixPath(name).parts[:1] in (("objects",), ("shallow",))
                if wanted and member.isfile() and (data := tar.extractfile(member)):
                    target = repo / ".git" / name
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.write_bytes(data.read())
    git(repo, "fsck", "--no-dangling")
    return ref


def fetch(target: Path, ref: str = PIN["commit"]) -> None:
    failures = []
    target.parent.mkdir(parents=True, exist_ok=True)
    # The mirror has no tags or branches, so it can serve only a commit id.
    for route in (
        (from_upstream, from_mirror) if re.fullmatch("[0-9a-f]{40}", ref) else (from_upstream,)
    ):
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            repo = Path(scratch, "checkout")
            repo.mkdir()
            try:
                git(repo, "init", "--quiet")
                git(repo, "checkout", "--quiet", "--detach", route(repo, ref))
            except Exception as error:
                failures.append(f"  {route.__name__.replace('_', ' ')}: {error}")
                continue
            if target.exists():
                target.rmdir()
            repo.rename(target)
            return
    sys.exit(
        "Could not fetch llama.cpp:\n" + "\n".join(failures) + "\nSupply a checkout yourself:\n"
        f"  git clone {PIN['url']} {target}\n  git -C {target} checkout {ref}"
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if not shutil.which("git"):
        sys.exit("Fetching llama.cpp needs git. Install it, or install from llamabind's sdist.")
    if folder.exists() and any(folder.iterdir()):
        sys.exit(f"{folder} is not a llama.cpp checkout. Empty it and build again.")
    fetch(folder, *sys.argv[2:])
