"""Flips single bits of a GGUF's header, and uses each result in a process of its own.

`python -m tests.files.flips MODEL COUNT SEED` prints how the processes ended, as JSON. It forks, so
it is a program and not a fixture: the test process has threads.
"""

import collections
import json
import os
import random
import resource
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

import gguf

import llamabind as lb

CPU_SECONDS = 10
ADDRESS_SPACE = 2 << 30
RUNAWAY = 512 << 20  # resident bytes, for a model of a few MiB
ENDINGS = {0: "ran", 10: "ModelLoadError", 11: "other typed error"}


def places(path):
    """What each byte of the header belongs to, and the bytes of its numbers and tensor types."""
    reader = gguf.GGUFReader(path)
    owners, numbers = {}, []
    for field in (*reader.fields.values(), *(tensor.field for tensor in reader.tensors)):
        offset = int(field.offset)
        for index, part in enumerate(field.parts):
            span = range(offset, offset + part.nbytes)
            owners |= dict.fromkeys(span, field.name)
            offset += part.nbytes
            if not field.types:  # a tensor: its name's length, name, rank, shape, type and offset
                if index == 4:
                    numbers.append(span[0])
            elif index in field.data[:4] and gguf.GGUFValueType.STRING not in field.types:
                numbers += span
    return owners, numbers


def use(path):
    with lb.Model(path, device="cpu") as model, model.context(n_ctx=256, threads=1) as ctx:
        if model.metadata.get("tokenizer.ggml.model") not in ("none", "no_vocab"):
            model.detokenize(model.tokenize("Zoë said: hello, 12345!\n<|end|>", parse_special=True))
        ctx.decode([1, 2, 3])
        ctx.decode([4])
        ctx.logits()


def use_and_exit(path, log):
    status = 1
    try:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
        use(path)
        status = 0
    except lb.ModelLoadError:
        status = 10
    except lb.Error as error:
        print(repr(error), file=sys.stderr, flush=True)
        status = 11
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def ending(path, log):
    """A value of ENDINGS, or else how the process died."""
    if not (child := os.fork()):
        use_and_exit(path, log)
    _, status, usage = os.wait4(child, 0)
    code = os.waitstatus_to_exitcode(status)
    if usage.ru_maxrss * 1024 > RUNAWAY:
        return f"took {usage.ru_maxrss >> 10} MiB"
    return ENDINGS.get(code) or f"exit {code}: {log.read_text(errors='replace')[-200:].strip()}"


def flip(path, offset, bit):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ (1 << bit)]))


def run(source, count, seed, folder):
    path, log = Path(shutil.copy(source, folder)), folder / "stderr"
    owners, numbers = places(path)
    use(path)  # the intact file works, and the children find the libraries loaded
    # Most of a header is names, where a flip is merely refused, so most flips go to the numbers.
    draw = random.Random(seed)
    aimed = [(offset, bit) for offset in numbers for bit in range(8)]
    flips = draw.sample(aimed, min(count * 2 // 3, len(aimed)))
    flips += [(draw.randrange(len(owners)), draw.randrange(8)) for _ in range(count - len(flips))]
    counts, deaths = collections.Counter(), []
    for offset, bit in flips:
        flip(path, offset, bit)
        end = ending(path, log)
        flip(path, offset, bit)
        if end in ENDINGS.values():
            counts[end] += 1
        else:
            deaths.append(f"byte {offset}, bit {bit}, in {owners.get(offset)}: {end}")
    return {"counts": counts, "deaths": deaths}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        report = run(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(scratch))
    print(json.dumps(report, indent=1))
