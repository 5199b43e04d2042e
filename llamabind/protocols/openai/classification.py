"""vLLM's /classify: translates a request for `Classifier.predict`, and writes the response."""

import time
from typing import Any

from llamabind import checks
from llamabind.protocols.fields import Fields
from llamabind.protocols.rules import APPLIED, Refused, Table, each

_ACTIVATION = ("use_activation", "activation", "softmax")  # vLLM's name, and its two older ones
TABLE: Table = {
    **each(APPLIED, "model input truncate truncate_prompt_tokens"),
    **dict.fromkeys(_ACTIVATION, APPLIED),
    **each(Refused("use the field use_activation", ()), "normalize raw_scores"),
    **each(Refused("send the texts as input"), "messages chat_template chat_template_kwargs"),
    **each(Refused("the model's own settings decide how a text is truncated"), "truncation_side"),
    "add_special_tokens": Refused("every text gets the model's special tokens", (True,)),
}


def options(fields: Fields, max_tokens: int, truncate: bool | None) -> dict[str, Any]:
    """`max_tokens` is the model's limit, and `truncate` applies where the request does not say."""
    truncate, limit = (
        fields.take("truncate", bool, truncate),
        fields.take("truncate_prompt_tokens", int),
    )
    if limit is not None:
        limit = max_tokens if limit == -1 else limit
        checks.integer("truncate_prompt_tokens", limit, 1, max_tokens)
    return {
        "normalize": all(fields.take(key, bool, True) for key in _ACTIVATION),
        "truncate": truncate if limit is None else True,
        "max_tokens": limit,
    }


def answer(id: str, model: str, rows: list[dict[str, float]], tokens: int) -> dict[str, Any]:
    data = [
        {
            "index": index,
            "label": max(row, key=row.__getitem__),
            "probs": list(row.values()),
            "num_classes": len(row),
        }
        for index, row in enumerate(rows)
    ]
    head = {"id": f"classify-{id}", "object": "list", "created": int(time.time()), "model": model}
    usage = {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0}
    return head | {"data": data, "usage": usage | {"prompt_tokens_details": None}}
