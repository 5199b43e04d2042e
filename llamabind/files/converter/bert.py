"""BERT, DistilBERT and the RoBERTa family, as embedders, rerankers or classifiers."""

from typing import Any

import gguf

from llamabind.files.converter.checkpoint import Checkpoint
from llamabind.files.converter.encoder_tokenizer import add_encoder_vocabulary
from llamabind.files.converter.output import GgufOutput
from llamabind.files.converter.sentence_config import labels, tokenizer_of
from llamabind.files.converter.tokenizer_settings import EncoderTokenizer

_ROBERTAS = ("Roberta", "XLMRoberta", "Camembert")
ARCHITECTURES = tuple(
    family + head
    for family in ("Bert", "DistilBert", *_ROBERTAS)
    for head in ("Model", "ForMaskedLM", "ForSequenceClassification")
)
# llama.cpp's converter drops BERT's pooler, which makes a reranker's scores meaningless.
_HEAD = {
    "pooler.dense": "cls",
    "pre_classifier": "cls",
    "classifier.dense": "cls",
    "classifier": "cls.output",
    "classifier.out_proj": "cls.output",
}
_PRETRAINING_HEADS = ("cls.", "lm_head", "vocab_")
_DISTILBERT_KEYS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "activation": "hidden_act",
}


def describe(checkpoint: Checkpoint) -> GgufOutput:
    config, is_roberta = checkpoint.config, checkpoint.architecture.startswith(_ROBERTAS)
    tokenizer = tokenizer_of(checkpoint)
    is_distilbert = checkpoint.architecture.startswith("Distil")
    if is_distilbert:
        config = {_DISTILBERT_KEYS.get(key, key): value for key, value in config.items()}
    # RoBERTa counts positions from just past its padding token's id.
    first_position = config.get("pad_token_id", 1) + 1 if is_roberta else 0
    marks_second_text = tokenizer.gives_token_types and not is_distilbert
    n_types = config.get("type_vocab_size", 2) if marks_second_text else 1
    output = _start(checkpoint, config, tokenizer, first_position, n_types)

    for stored_name, tensor in checkpoint.tensors().items():
        prefix, _, rest = stored_name.partition(".")
        name = rest if prefix in ("bert", "distilbert", "roberta") else stored_name
        module, _, part = name.rpartition(".")
        part = {"gamma": "weight", "beta": "bias"}.get(part, part)
        if module in _HEAD:
            if labels(checkpoint) and not (is_roberta and module == "pooler.dense"):
                output.add(f"{_HEAD[module]}.{part}", tensor, f32=True)
        elif not module.startswith(_PRETRAINING_HEADS):
            name = output.name(f"{module}.{part}")
            if name == "position_embd.weight":
                output.add(name, tensor.rows(first_position, tensor.shape[0]), f32=True)
            elif name == "token_types.weight":
                output.add(name, tensor.rows(0, n_types), f32=True)
            else:
                output.add(name, tensor)
    return output


def _start(
    checkpoint: Checkpoint,
    config: dict[str, Any],
    tokenizer: EncoderTokenizer,
    first_position: int,
    n_types: int,
) -> GgufOutput:
    """Add the metadata first, so that an unsupported model is refused before its weights are downloaded."""
    variant = config.get("hidden_act", "gelu"), config.get("position_embedding_type", "absolute")
    if variant != ("gelu", "absolute"):
        raise checkpoint.unsupported(
            f"its hidden_act and position_embedding_type are {variant}, not gelu and absolute"
        )
    output = GgufOutput(checkpoint, gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    writer = output.writer
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"] - first_position)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_causal_attention(False)
    writer.add_token_type_count(n_types)
    add_encoder_vocabulary(writer, checkpoint, tokenizer, config["vocab_size"])
    if names := labels(checkpoint):
        writer.add_pooling_type(gguf.PoolingType.RANK)
        writer.add_classifier_output_labels(names)
    return output
