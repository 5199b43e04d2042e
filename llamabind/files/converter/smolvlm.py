"""SmolVLM: a Llama, and a vision tower that goes into a projector file of its own."""

import gguf

from llamabind.files.converter import llama
from llamabind.files.converter.checkpoint import Checkpoint
from llamabind.files.converter.output import GgufOutput

ARCHITECTURES = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
_VISION = ("model.vision_model.", "model.connector.")


def describe(checkpoint: Checkpoint) -> GgufOutput:
    config = {"vocab_size": checkpoint.config.get("vocab_size"), **checkpoint.config["text_config"]}
    output = llama.start(checkpoint, config, gguf.MODEL_ARCH.LLAMA)
    tensors = checkpoint.tensors()
    text = {
        name.replace("text_model.", ""): t
        for name, t in tensors.items()
        if not name.startswith(_VISION)
    }
    return llama.add_tensors(output, config, text, rotate=True)


def describe_projector(checkpoint: Checkpoint) -> GgufOutput:
    # Keys that have transformers' default are left out of the config.
    config = {
        "hidden_size": 1152,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_hidden_layers": 12,
    }
    config |= checkpoint.config["vision_config"]
    images = checkpoint.json("preprocessor_config.json")
    images = checkpoint.json("processor_config.json").get("image_processor", images)
    output = GgufOutput(checkpoint, gguf.MODEL_ARCH.MMPROJ, config["num_hidden_layers"])
    writer = output.writer
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(checkpoint.config["text_config"]["hidden_size"])
    writer.add_vision_image_size(config["image_size"])
    writer.add_vision_patch_size(config["patch_size"])
    writer.add_vision_embedding_length(config["hidden_size"])
    writer.add_vision_feed_forward_length(config["intermediate_size"])
    writer.add_vision_block_count(config["num_hidden_layers"])
    writer.add_vision_head_count(config["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(config.get("layer_norm_eps", 1e-6))
    writer.add_vision_use_gelu(True)
    writer.add_vision_projector_scale_factor(checkpoint.config.get("scale_factor", 2))
    writer.add_vision_image_mean(images["image_mean"])
    writer.add_vision_image_std(images["image_std"])
    writer.add_vision_preproc_image_size(images["size"]["longest_edge"])
    for name, tensor in checkpoint.tensors().items():
        if name.startswith(_VISION):
            output.add(output.name(name), tensor, f32=".embeddings." in name)
    return output
