"""Batch inference with Ray Data: each actor holds an engine, and runs a whole batch together."""

from typing import Any

import ray

import llamabind as lb


class Answer:
    def __init__(self) -> None:
        self.llm = lb.Engine("HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0", threads=1, n_ctx=2048)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        running = [
            self.llm.chat(question, temperature=0, max_tokens=20) for question in batch["question"]
        ]
        return batch | {"answer": [generation.result().text for generation in running]}


questions = [
    {"question": f"What is the capital of {country}?"} for country in ("France", "Japan", "Italy")
]
actors = ray.data.ActorPoolStrategy(min_size=1, max_size=2)
for row in (
    ray.data.from_items(questions)
    .map_batches(Answer, batch_size=32, compute=actors, num_cpus=1)
    .take_all()
):
    print(row["question"], row["answer"])
