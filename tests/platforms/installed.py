"""Running code against a preset's wheel, in an environment of its own."""

import functools
import http.server
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from tests.support import ROOT, python_command

SMOKE = Path(__file__).with_name("smoke.py")
GREEDY = """
    def greedy(device, **options):
        with lb.Model(sys.argv[1], device=device, **options) as model, model.context(n_ctx=256) as ctx:
            return model.layer_devices, "".join(ctx.stream("The capital of France is", max_tokens=4))
"""


def wheel_of(preset):
    folder = "release-cpu/repaired" if preset == "portable" else f"{preset}/wheel"
    [wheel] = (ROOT / "build" / folder).glob("llamabind-*.whl")
    return wheel


@contextmanager
def served(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def make_index(*arguments):
    command = [sys.executable, ROOT / "release/make_index.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@contextmanager
def index_of(preset, folder):
    """The URL of an index on loopback, with a GPU preset's plug-in and the base wheel."""
    done = make_index(ROOT / "build" / preset / "wheel", folder)
    assert done.returncode == 0, done.stderr
    with served(folder) as url:
        yield url


class Installed:
    def __init__(self, folder, *requirement, python=sys.executable):
        self.folder, self.python = folder, folder / "bin" / "python"
        subprocess.run([python, "-m", "venv", folder], check=True)
        self.install("--only-binary=:all:", *requirement)

    def install(self, *arguments, **env):
        self.call(self.python, "-m", "pip", "install", "--quiet", *arguments, **{"PATH": ""} | env)

    def call(self, *command, **env):
        # OpenBLAS must detect an emulated CPU for itself.
        inherited = {key: value for key, value in os.environ.items() if key != "OPENBLAS_CORETYPE"}
        done = subprocess.run(
            command, cwd=self.folder, env=inherited | env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def run(self, code, *args, **env):
        return self.call(self.python, *python_command(code, *args)[1:], **env)
