"""Let a model call a function. Usage: python tool_loop.py MODEL [TEMPLATE.jinja]"""

import sys
from pathlib import Path
from typing import Any

import llamabind as lb


def weather(city: str) -> str:
    """Get the weather in a city.

    Args:
        city: The city's name.
    """
    return f"It is 21 degrees in {city}."


template = Path(sys.argv[2]).read_text() if sys.argv[2:] else None
messages: list[Any] = [{"role": "user", "content": "What is the weather in Paris?"}]
with lb.Engine(sys.argv[1], chat_template=template, n_ctx=2048) as llm:
    # A capable model can use "auto" throughout. A small one must be told when to call a tool.
    for choice in ("required", "none"):
        result = llm.chat(
            messages,
            tools=[weather],
            tool_choice=choice,
            parallel_tool_calls=False,
            temperature=0,
            max_tokens=100,
        ).result()
        for call in result.tool_calls:
            print(f"{call.name}({call.arguments})")
        messages += [result.message, *lb.run_tools(result.tool_calls, [weather])]
    print(result.text)
