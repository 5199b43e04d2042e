"""Label the base wheel's version, as in 0.1.0+base: `python label_wheel.py WHEEL...`.

No public index can hold such a version. The label is the same on every platform, so that one lock
file serves them all. A plug-in has its label already. Each wheel is replaced. Needs `wheel`.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

LABEL = "base"


def label(wheel: Path) -> Path:
    if "+" in wheel.name:
        return wheel
    with tempfile.TemporaryDirectory(dir=wheel.parent) as scratch:
        tool = [sys.executable, "-m", "wheel"]
        subprocess.run([*tool, "unpack", "--dest", scratch, str(wheel)], check=True)
        [root] = Path(scratch).iterdir()
        build = json.loads((root / "llamabind/capi/native/build.json").read_bytes())
        if (backend := build["backend"]) not in ("cpu", "metal"):
            sys.exit(
                f"{wheel} has {backend} built in, so it is not a base wheel. For an index, build "
                f"llamabind without it, and the plug-in with `pip wheel ./plugins/{backend}`."
            )
        [info] = root.glob("*.dist-info")
        info = info.rename(root / f"{info.stem}+{LABEL}.dist-info")

        metadata = (info / "METADATA").read_text("utf-8")
        metadata = re.sub(r"(?m)^Version: .*", rf"\g<0>+{LABEL}", metadata, count=1)
        (info / "METADATA").write_bytes(metadata.encode())

        subprocess.run([*tool, "pack", "--dest-dir", scratch, str(root)], check=True)
        [packed] = Path(scratch).glob("*.whl")
        labelled = packed.replace(wheel.with_name(packed.name))
    wheel.unlink()
    return labelled


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(label(Path(argument)))
