"""`llm.map` beside submitting everything at once: python -m benchmarks.mapping"""

import llamabind as lb
from benchmarks.harness import SMALL, compare, seconds

OPTIONS: dict[str, object] = {"max_tokens": 8, "ignore_eos": True, "cache": False}

if __name__ == "__main__":
    texts = [f"Name the number {n}." for n in range(128)]
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    with lb.Engine(f"{SMALL}:Q8_0", n_ctx=4096, chat_template=template, defaults=OPTIONS) as llm:
        compare(
            "128 prompts, 8 tokens each",
            {
                "llamabind, map": lambda: seconds(lambda: list(llm.map(texts))),
                "llamabind, all at once": lambda: seconds(
                    lambda: [each.result() for each in list(map(llm.chat, texts))]
                ),
            },
        )
