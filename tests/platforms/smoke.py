"""Convert a small model and run it, with nothing but an installed wheel. Needs no download."""

import sys
import tempfile
from pathlib import Path

import llamabind as lb

sys.path.append(str(Path(__file__).parents[1]))
import checkpoints

with tempfile.TemporaryDirectory() as folder:
    checkpoints.make(Path(folder))
    path = lb.convert(folder, Path(folder, "m.gguf"), quantize="Q8_0")
    with lb.Engine(path, device="cpu", threads=1, chat_template="{{ messages[0].content }}") as llm:
        result = llm.chat("Hello", grammar='root ::= "ok" [0-9]').result()
        assert result.text.startswith("ok"), result
        print(
            "ran",
            *llm.generate("Hello", temperature=0, max_tokens=4, ignore_eos=True).result().tokens,
        )
