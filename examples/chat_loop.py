"""A conversation in the terminal. Each turn reuses the KV cache of the earlier turns."""

import sys

import llamabind as lb

messages = [{"role": "system", "content": "You are a brief assistant."}]
with lb.Engine("HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0") as llm:
    print("> ", end="", flush=True)
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        with llm.chat(messages, overflow="drop_oldest", temperature=0, max_tokens=200) as reply:
            for chunk in reply:
                print(chunk.text, end="", flush=True)
            messages.append(reply.result().message)
        print("\n> ", end="", flush=True)
