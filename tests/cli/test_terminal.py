"""`llamabind chat` in a pseudo-terminal, and commands that are stopped."""

import base64
import contextlib
import json
import os
import select
import signal
import subprocess
import sys

import pytest
from PIL import Image

from tests.support import ROOT, SMOL, python_command, random_projector, until

pytestmark = pytest.mark.posix
LLAMABIND = [sys.executable, "-m", "llamabind"]
READY = b"\x1b[?2004h"  # a prompt turns bracketed pastes on


@contextlib.contextmanager
def chatting(folder, *arguments):
    """Yields a function that types keys, and waits for the next prompt after an expected text."""
    ours, theirs = os.openpty()

    def say(keys, expected=b""):
        os.write(ours, keys.encode())
        seen = b""
        while READY not in seen.partition(expected or READY)[2] and (expected or READY not in seen):
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)

    env = os.environ | {
        "LLAMABIND_CACHE": str(folder),
        "TERM": "xterm",
        "PROMPT_TOOLKIT_NO_CPR": "1",
    }
    command = [*LLAMABIND, "chat", *arguments, "-n", "2", "--n-ctx", "512", "--temperature", "0"]
    process = subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, env=env, cwd=folder
    )
    try:
        say("")
        yield say
        os.write(ours, b"/bye\r")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


def test_a_conversation(quick, tmp_path):
    with chatting(tmp_path, quick.path) as say:
        say("/help\r", b"Forget the conversation")
        say("/stats\r", b"is shown")
        say("Forget me\r", b"tokens/s")
        say("/clear\r", b"Cleared")
        say(f"/load {ROOT}/tests/fixtures/conversation-v1.json\r", b"Loaded 2")
        say("never sent\x03")
        say("\x1b[200~Tell me\ra story\x1b[201~\r", b"was cut at 2 tokens")
        say("/save talk.json\r", b"Saved")
    messages = json.loads((tmp_path / "talk.json").read_text())["messages"]
    assert [m["content"] for m in messages if m["role"] == "user"] == ["Hi", "Tell me\na story"]
    assert "Forget me" in (tmp_path / "chat-history").read_text()


def test_an_image_goes_with_the_next_message_and_is_saved(shallow, tmp_path):
    projector = random_projector(tmp_path / "p.gguf", shallow.metadata["llama.embedding_length"])
    Image.new("RGB", (48, 48), "red").save(tmp_path / "red square.webp")
    with chatting(tmp_path, shallow.path, "--projector", projector) as say:
        say("/image absent.png\r", b"Error")
        # A terminal types a dropped file's name like this.
        say("/image red\\ square.webp\r", b"will be sent with")
        say("What is it?\r", b"was cut")
        say("/save talk.json\r", b"Saved")
        say("/load talk.json\r", b"Loaded 2")
        say("And now?\r", b"was cut")
    image, text = json.loads((tmp_path / "talk.json").read_text())["messages"][0]["content"]
    assert base64.b64decode(image["image"]) == (tmp_path / "red square.webp").read_bytes()
    assert text["text"] == "What is it?"


def test_a_terminated_conversion_leaves_nothing(smol, tmp_path):
    with subprocess.Popen(
        [*LLAMABIND, "convert", SMOL, tmp_path / "m.gguf", "--quantize", "Q4_K_M"]
    ) as process:
        until(lambda: any(tmp_path.iterdir()))
        process.terminate()
    assert (process.returncode, list(tmp_path.iterdir())) == (128 + signal.SIGTERM, [])


@pytest.mark.linux
def test_a_full_disk_is_a_plain_error(quick):
    with open("/dev/full", "w") as full:
        command = [*LLAMABIND, "chat", quick.path, "Hi", "-n", "2", "--n-ctx", "256"]
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=full,
            stderr=subprocess.PIPE,
            text=True,
            check=False,
        )
    assert (done.returncode, done.stderr) == (1, "Error: [Errno 28] No space left on device\n")


@pytest.mark.posix
def test_a_model_s_escape_sequences_stay_text_on_a_terminal(quick):
    hostile = "\x1b]0;title\x07\x9b2J\rok"
    code = """
        from llamabind.cli import main
        chat = lb.Engine.chat
        lb.Engine.chat = lambda self, *args, **keys: chat(self, "Hi", choices=[sys.argv[2]])
        main(["chat", sys.argv[1], "Hi", "--n-ctx", "256"])
    """
    command, quiet = python_command(code, quick.path, hostile), subprocess.DEVNULL
    ours, theirs = os.openpty()
    subprocess.run(command, stdin=quiet, stdout=theirs, check=True)
    assert os.read(ours, 1000).decode() == "\\x1b]0;title\\x07\\x9b2J\\x0dok\r\n"
    os.close(ours)
    os.close(theirs)
    piped = subprocess.run(command, stdin=quiet, capture_output=True, check=True)
    assert piped.stdout.decode() == hostile + "\n"
