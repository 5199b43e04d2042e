"""The rule for each field of Ollama's routes."""

from llamabind.protocols import history_tables
from llamabind.protocols.openai import openai_tables
from llamabind.protocols.rules import ALWAYS_OFF, APPLIED, NO_OP, NOT_APPLIED, Refused, Table, each

# The operator decides how a model is loaded, and a prompt that does not fit is truncated only on request.
_LOADING = """num_ctx num_keep num_batch num_gpu main_gpu num_thread numa low_vram f16_kv logits_all
    vocab_only use_mmap use_mlock embedding_only draft_num_predict"""
OPTIONS: Table = {
    **each(APPLIED, f"{openai_tables.ENGINE_KEYWORDS} seed stop num_predict max_tokens"),
    **each(APPLIED, "logit_bias repetition_penalty"),
    **each(NOT_APPLIED, _LOADING),
    "tfs_z": Refused("llama.cpp no longer has this sampler", (1,)),
    "penalize_newline": Refused("penalties apply to every token, including newlines", (True,)),
}
_MODEL: Table = {"model": APPLIED, **each(NOT_APPLIED, "keep_alive runner")}
_COMMON: Table = {
    **_MODEL,
    **each(APPLIED, "stream format think truncate logprobs top_logprobs priority cache_salt"),
    "options": OPTIONS,
    "shift": ALWAYS_OFF,
    "template": Refused("the server's operator chooses the template"),
    "_debug_render_only": Refused("this server does not show its prompts"),
    **each(Refused("this server answers only in text"), "width height steps"),
}
CHAT: Table = {
    **_COMMON,
    "messages": history_tables.OLLAMA_MESSAGES,
    "tools": openai_tables.CHAT["tools"],
    "tool_choice": Refused(
        "Ollama's API cannot force a call, so use /v1/chat/completions", ("auto",)
    ),
}
GENERATE: Table = {**_COMMON, **each(APPLIED, "prompt suffix system images context raw")}
# No option changes an embedding, but clients send their sampling options anyway.
EMBED: Table = {**openai_tables.EMBEDDINGS, **_MODEL, "options": {}, "encoding_format": NOT_APPLIED}
EMBEDDINGS: Table = {**EMBED, "prompt": APPLIED, "input": Refused("send it to /api/embed")}
SHOW: Table = {"model": APPLIED, "name": NO_OP, "verbose": ALWAYS_OFF}
