"""Ask one question, then several at once."""

import llamabind as lb

with lb.Engine("HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0") as llm:
    print(llm.chat("Name a fruit.", max_tokens=30).result().text)

    # Every request starts at once, so these run together in one batch.
    countries = ["France", "Japan", "Italy"]
    running = [
        llm.chat(f"What is the capital of {c}?", temperature=0, max_tokens=30) for c in countries
    ]
    for generation in running:
        print(generation.result().text)
