"""Ask about an image. Usage: python ask_image.py IMAGE QUESTION..."""

import sys
from pathlib import Path

import llamabind as lb

image = {"type": "image", "image": Path(sys.argv[1])}
with lb.Engine("HuggingFaceTB/SmolVLM-256M-Instruct") as llm:
    for question in sys.argv[2:]:  # the image is encoded for the first question only
        content = [image, {"type": "text", "text": question}]
        result = llm.chat(
            [{"role": "user", "content": content}], temperature=0, max_tokens=60
        ).result()
        print(result.text.strip(), f"({result.usage.cached_tokens} tokens from the cache)")
