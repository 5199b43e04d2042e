"""Starting llamabind and its peers, each in a process of its own, and giving them requests."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.harness import PEER_PROGRAMS, PEERS, THREADS

Answers = list[tuple[int, str]]


class Contender:
    process: "subprocess.Popen[str]"

    def run(self, requests: list[dict[str, Any]]) -> tuple[float, Answers]:
        """Submit the requests together. Returns the seconds until the last answer, and the answers."""
        raise NotImplementedError

    def peak_mib(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.process.kill()
        self.process.wait()


class Library(Contender):
    def __init__(
        self, name: str, model: object, preset: str = "", kernels: str = "", **settings: Any
    ) -> None:
        is_ours = name.startswith("llamabind")
        python = sys.executable if is_ours else PEER_PROGRAMS / "python"
        env = os.environ | {"LLAMA_CPP_LIB_PATH": str(PEERS)}
        if kernels:
            env["LLAMABIND_KERNELS"] = kernels
        if preset:
            env["LLAMABIND_LIB_DIR"] = str(PEERS.parents[1] / preset / "lib")
        self.process = subprocess.Popen(
            [
                python,
                Path(__file__).with_name("drivers.py"),
                name,
                str(model),
                json.dumps(settings),
            ],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if is_ours else subprocess.DEVNULL,
            text=True,
        )

    def run(self, requests: list[dict[str, Any]]) -> tuple[float, Answers]:
        assert self.process.stdin and self.process.stdout
        print(json.dumps(requests), file=self.process.stdin, flush=True)
        line = next(line for line in self.process.stdout if line.startswith("RESULT "))
        seconds, answers = json.loads(line.removeprefix("RESULT "))
        return seconds, answers


class Server(Contender):
    """An HTTP server on loopback. `command` gets the port appended."""

    def __init__(self, *command: object, health: str = "/health") -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        arguments = [*map(str, command), "--port", str(port)]
        self.process = subprocess.Popen(
            arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True
        )
        while self.process.poll() is None:
            with suppress(OSError), urllib.request.urlopen(self.url + health):
                return
            time.sleep(0.01)
        raise RuntimeError(f"{arguments} did not start")

    def get(self, route: str) -> Any:
        with urllib.request.urlopen(self.url + route) as response:
            return json.load(response)

    def post(self, route: str, body: dict[str, Any]) -> bytes:
        request = urllib.request.Request(
            self.url + route, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request) as response:
            return bytes(response.read())

    def run(self, requests: list[dict[str, Any]]) -> tuple[float, Answers]:
        began = time.perf_counter()
        with ThreadPoolExecutor(len(requests)) as pool:
            results = [
                json.loads(r)
                for r in pool.map(lambda body: self.post("/completion", body), requests)
            ]
        return time.perf_counter() - began, [(r["tokens_predicted"], r["content"]) for r in results]


def llama_server(model: Path, *options: object) -> Server:
    return Server(PEERS / "llama-server", "-m", model, "-t", THREADS, *options)
