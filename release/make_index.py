"""Turn a folder of labelled wheels into one static index, for pip and uv."""

import argparse
import hashlib
import html
import shutil
import sys
import tempfile
import zipfile
from collections import defaultdict
from email import message_from_bytes
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

PROJECTS = ("llamabind", "llamabind-cuda", "llamabind-vulkan")
MARK = ".llamabind-index"  # marks a folder that this script made, and may replace


class Wheel(NamedTuple):
    """A file's entry in the index."""

    path: Path
    project: str
    requires_python: str
    sha256: str


def read(path: Path) -> Wheel:
    try:
        with zipfile.ZipFile(path) as archive:
            [name] = [name for name in archive.namelist() if name.endswith(".dist-info/METADATA")]
            metadata = message_from_bytes(archive.read(name))
    except (zipfile.BadZipFile, ValueError):
        sys.exit(f"{path} is not a whole wheel. Build or download it again.")
    project = str(metadata["Name"]).replace("_", "-")
    if project not in PROJECTS:
        sys.exit(f"{path} is not a wheel of llamabind. Take it out of the folder.")
    if "+" not in str(metadata["Version"]):
        sys.exit(f"{path} has no label in its version. Run release/label_wheel.py on it.")
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    return Wheel(path, project, metadata.get("Requires-Python", ""), digest)


def link(href: str, text: str, requires_python: str = "") -> str:
    python = f' data-requires-python="{html.escape(requires_python)}"' if requires_python else ""
    return f'<a href="{html.escape(href)}"{python}>{html.escape(text)}</a><br>\n'


def write_page(folder: Path, links: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    head = '<!DOCTYPE html>\n<meta charset="utf-8">\n<title>llamabind</title>\n'
    (folder / "index.html").write_text(head + "".join(links), "utf-8")


def write_site(site: Path, source: Path, wheels: list[Wheel], url: str | None) -> None:
    links: dict[str, list[str]] = defaultdict(list)
    for wheel in wheels:
        place = quote(wheel.path.relative_to(source).as_posix())
        href = f"{url.rstrip('/') if url else '../wheels'}/{place}#sha256={wheel.sha256}"
        links[wheel.project].append(link(href, wheel.path.name, wheel.requires_python))
        if not url:
            copy = site / "wheels" / wheel.path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(wheel.path, copy)
    write_page(site, [link(f"{project}/", project) for project in links])
    for project, its_links in links.items():
        write_page(site / project, its_links)
    (site / MARK).touch()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", type=Path, help="the folder; its subfolders count too")
    parser.add_argument("site", type=Path, help="the folder to write")
    parser.add_argument(
        "--url", help="where the wheels' folder is served; without it, they are copied"
    )
    options = parser.parse_args()
    site = options.site.resolve()
    if site.exists() and any(site.iterdir()) and not (site / MARK).exists():
        sys.exit(f"{site} holds files that are not an index. Name an empty or a new folder.")
    paths = [p for p in sorted(options.wheels.rglob("*.whl")) if site not in p.resolve().parents]
    if not paths:
        sys.exit(f"{options.wheels} has no wheels. Run release/build_wheel.sh first.")
    wheels = [read(path) for path in paths]

    site.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=site.parent) as scratch:
        write_site(Path(scratch, "new"), options.wheels, wheels, options.url)
        if site.exists():
            site.rename(Path(scratch, "old"))
        Path(scratch, "new").rename(site)
    print(f"{site}: {', '.join(sorted({wheel.project for wheel in wheels}))}")


if __name__ == "__main__":
    main()
