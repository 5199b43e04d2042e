"""BERT, as an embedder or a reranker."""

import gguf

from llamabind.files.converter.checkpoint import Checkpoint
from llamabind.files.converter.output import Output
from llamabind.files.converter.pooling import add_pooling
from llamabind.files.converter.tokenizer import add_word_pieces

ARCHITECTURES = ("BertModel", "BertForMaskedLM", "BertForSequenceClassification")
# Upstream's converter drops the pooler, and its rerankers then score nonsense.
_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}


def describe(checkpoint: Checkpoint) -> Output:
    config, ranks = checkpoint.config, checkpoint.architecture == "BertForSequenceClassification"
    variant = config.get("hidden_act", "gelu"), config.get("position_embedding_type", "absolute")
    if variant != ("gelu", "absolute"):
        raise checkpoint.unsupported(f"it is a BERT with {variant}")
    output = Output(checkpoint, gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    writer = output.writer
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_causal_attention(False)
    writer.add_token_type_count(config.get("type_vocab_size", 2))
    add_word_pieces(writer, checkpoint, config["vocab_size"])
    if ranks:
        writer.add_pooling_type(gguf.PoolingType.RANK)
        writer.add_classifier_output_labels(list(config.get("id2label", {0: "0", 1: "1"}).values()))
    else:
        add_pooling(writer, checkpoint)

    for stored_name, tensor in checkpoint.tensors().items():
        module, _, part = stored_name.removeprefix("bert.").rpartition(".")
        part = {"gamma": "weight", "beta": "bias"}.get(part, part)
        if module in _HEAD:
            if ranks:
                output.add(f"{_HEAD[module]}.{part}", tensor, f32=True)
        elif not module.startswith("cls."):  # the heads of pre-training
            name = output.name(f"{module}.{part}")
            output.add(name, tensor, f32=name.startswith(("position_embd", "token_types")))
    return output
