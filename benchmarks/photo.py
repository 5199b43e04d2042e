"""A photo's first token on SmolVLM-256M: python -m benchmarks.photo"""

import base64
import io
import itertools
import time

import numpy as np
from PIL import Image

import llamabind as lb
from benchmarks.contenders import llama_server
from benchmarks.harness import compare, gguf
from llamabind.files.source import locate

SOURCE = "HuggingFaceTB/SmolVLM-256M-Instruct"


def question(seed: int) -> list[dict[str, object]]:
    """About a new photo of 12 megapixels, so that no cache has it."""
    cells, file = np.random.default_rng(seed).integers(0, 256, (30, 40, 3), np.uint8), io.BytesIO()
    Image.fromarray(cells).resize((4000, 3000), Image.Resampling.BICUBIC).save(file, "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What is this?"},
    ]
    return [{"role": "user", "content": parts}]


def main() -> None:
    seeds, exact = itertools.count(), locate(SOURCE).projector(None)
    with (
        lb.Engine(f"{SOURCE}:Q8_0", n_ctx=4096) as llm,
        llama_server(gguf(f"{SOURCE}:Q8_0"), "-c", 4096, "--mmproj", exact) as server,
    ):

        def first_token(is_ours: bool) -> float:
            messages, began = question(next(seeds)), time.perf_counter()
            if is_ours:
                llm.chat(messages, max_tokens=1).result()
            else:
                server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 1})
            return time.perf_counter() - began

        contenders = {"llamabind": lambda: first_token(True)}
        contenders["llama-server, with the F16 projector"] = lambda: first_token(False)
        compare("A photo, to the first token", contenders, once=True)


if __name__ == "__main__":
    main()
