"""Fail unless a small model answers a question on one device: `python chat_on.py DEVICE`."""

import sys

import llamabind as lb

if __name__ == "__main__":
    device = sys.argv[1]
    with lb.Engine("HuggingFaceTB/SmolLM2-135M-Instruct", device=device) as llm:
        places = set(llm.model.layer_devices)
        reply = llm.chat("What is the capital of France?", temperature=0, max_tokens=16)
        text = reply.result().text
    print(f"On {', '.join(places)}: {text}")
    if "Paris" not in text or not all(place.startswith(device) for place in places):
        sys.exit(f"Expected an answer that names Paris, with every layer on {device}.")
