"""Tiny random checkpoints of multimodal families, and what transformers makes of a chat with them."""

import io
import wave

import gguf
import numpy as np
import torch
import transformers as tf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, normalizers

from tests.multimodal.scenarios import TEMPLATE
from tests.support import SMOL, vocab_path

TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
TEXT |= {"num_key_value_heads": 2, "max_position_embeddings": 8192}


class Checkpoint:
    """A subclass gives the tokens that open, fill and close an attachment, and makes the model."""

    marks: tuple[str, str, str]
    start = ""

    def __init__(self, folder):
        torch.manual_seed(0)
        self.tokenizer = self.make_tokenizer()
        self.tokenizer.chat_template = TEMPLATE
        self.ids = self.tokenizer.convert_tokens_to_ids(list(self.marks))
        self.model, self.processor = self.make()
        self.model.eval()
        with torch.no_grad():
            for name, weights in self.model.named_parameters():
                # The usual small weights would leave the logits almost the same for any input.
                if weights.ndim > 1:
                    weights.normal_(0, weights[0].numel() ** -0.5 * (4 if "lm_head" in name else 1))
                else:
                    weights += 0.1 * torch.randn_like(weights)
        for part in (self.model, self.tokenizer):
            part.save_pretrained(folder)
        self.save_processor(folder)

    def save_processor(self, folder):
        self.processor.save_pretrained(folder)

    def make_tokenizer(self):
        """Upstream's converter takes only a byte-level tokenizer that it knows."""
        tokenizer = tf.AutoTokenizer.from_pretrained(SMOL)
        tokenizer.add_tokens(list(self.marks), special_tokens=True)
        return tokenizer

    def inputs(self, messages):
        parts = [part for message in messages for part in _parts(message)]
        media = [part[part["type"]] for part in parts if part["type"] != "text"]
        features, sizes = self.encode(media) if media else ({}, [])
        opening, filler, closing = self.marks
        filled = (opening + filler * size + closing for size in sizes)
        chat = [
            message | {"content": "".join(p.get("text") or next(filled) for p in _parts(message))}
            for message in messages
        ]
        text = self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        return self.tokenizer(self.start + text, add_special_tokens=False).input_ids, features

    def logprobs(self, messages, answer):
        """A row for each token of the answer."""
        prompt, features = self.inputs(messages)
        tokens = torch.tensor([prompt + list(answer[:-1])])
        if "pixel_values" in features:
            features["mm_token_type_ids"] = (tokens == self.ids[1]).long()
        with torch.no_grad():
            logits = self.model(tokens, attention_mask=torch.ones_like(tokens), **features).logits
        return logits[0, len(prompt) - 1 :].log_softmax(-1).numpy()


def _parts(message):
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _images(media):
    return [Image.open(io.BytesIO(data)) for data in media]


class Qwen35(Checkpoint):
    """Recurrent layers, and M-RoPE."""

    marks = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
    classes = (tf.Qwen3_5Config, tf.Qwen3_5ForConditionalGeneration)

    def differences(self):
        """The family's own settings: of the text model, of its RoPE, and of the encoder."""
        text = {"layer_types": ["linear_attention", "full_attention"] * 2}
        text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        return text, {"partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}, {}

    def make_tokenizer(self):
        fields = gguf.GGUFReader(vocab_path("qwen35")).fields
        pieces, merges = (
            fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "merges")
        )
        vocabulary = {piece: i for i, piece in enumerate(pieces) if not piece.startswith("[PAD")}
        tokenizer = tf.Qwen3_5Tokenizer(vocabulary, [tuple(pair.split(" ")) for pair in merges])
        tokenizer.add_tokens(list(self.marks), special_tokens=True)
        return tokenizer

    def make(self):
        text, rope, vision = self.differences()
        rope |= {"rope_type": "default", "rope_theta": 1e3, "mrope_interleaved": True}
        text |= {"vocab_size": len(self.tokenizer), "num_hidden_layers": 4, "head_dim": 64}
        vision |= {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2}
        vision |= {"out_hidden_size": 64, "num_position_embeddings": 64}
        config = self.classes[0](
            text_config=TEXT | text | {"rope_parameters": rope},
            vision_config=vision,
            vision_start_token_id=self.ids[0],
            image_token_id=self.ids[1],
            vision_end_token_id=self.ids[2],
        )
        size, half = {"shortest_edge": 8 * 32**2, "longest_edge": 4096 * 32**2}, [0.5] * 3
        processor = tf.Qwen2VLImageProcessor(
            patch_size=16, size=size, image_mean=half, image_std=half
        )
        return self.classes[1](config), processor

    def encode(self, media):
        features = dict(self.processor(_images(media), return_tensors="pt"))
        return features, (features["image_grid_thw"].prod(1) // 4).tolist()


class Qwen3VL(Qwen35):
    """M-RoPE, and an image's features also go into later layers."""

    classes = (tf.Qwen3VLConfig, tf.Qwen3VLForConditionalGeneration)
    make_tokenizer = Checkpoint.make_tokenizer

    def differences(self):
        return {}, {"mrope_section": [12, 10, 10]}, {"deepstack_visual_indexes": [0]}


class Gemma4(Checkpoint):
    """A sliding window, and an image's tokens see each other."""

    marks, start = ("<|image>", "<|image|>", "<image|>"), "<bos>"

    def make_tokenizer(self):
        special = ["<pad>", "<eos>", "<bos>", "<unk>"]
        pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "t", "h", "th"]
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        tokenizer = Tokenizer(models.BPE(vocabulary, [("t", "h")], byte_fallback=True))
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
        names = {f"{piece[1:-1]}_token": piece for piece in special}
        return tf.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, extra_special_tokens=list(self.marks), **names
        )

    def make(self):
        text = {"vocab_size": len(self.tokenizer), "num_hidden_layers": 4, "head_dim": 32}
        text |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 128}
        text |= {"global_head_dim": 64, "hidden_size_per_layer_input": 0}
        text |= {"use_bidirectional_attention": "vision", "final_logit_softcapping": 30.0}
        vision = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
        vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
        config = tf.Gemma4Config(
            text_config=TEXT | text,
            vision_config=vision | {"position_embedding_size": 128},
            boi_token_id=self.ids[0],
            image_token_id=self.ids[1],
            eoi_token_id=self.ids[2],
        )
        # llama.cpp keeps an image's size between 70 and 1,120 tokens, where transformers aims at 280.
        return tf.Gemma4ForConditionalGeneration(config), tf.Gemma4ImageProcessor(do_resize=False)

    def save_processor(self, folder):
        """As Gemma 4 is published."""
        settings = self.processor.to_json_string()
        (folder / "processor_config.json").write_text(f'{{"image_processor": {settings}}}')

    def encode(self, media):
        features = dict(self.processor(_images(media), return_tensors="pt"))
        return features, list(map(int, features.pop("num_soft_tokens_per_image")))


class Qwen2Audio(Checkpoint):
    marks = ("<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>")

    def make(self):
        text = {"model_type": "qwen2", "vocab_size": len(self.tokenizer), "num_hidden_layers": 2}
        audio = {"encoder_layers": 3, "encoder_attention_heads": 2, "encoder_ffn_dim": 128}
        config = tf.Qwen2AudioConfig(
            text_config=TEXT | text,
            audio_config=audio | {"d_model": 64},
            audio_token_index=self.ids[1],
        )
        return tf.Qwen2AudioForConditionalGeneration(config), tf.WhisperFeatureExtractor(128)

    def encode(self, media):
        def samples(data):
            with wave.open(io.BytesIO(data)) as file:
                return np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768

        features = self.processor(
            list(map(samples, media)), sampling_rate=16000, return_tensors="pt"
        )
        # llama.cpp pads a sound to 30 seconds, and attends to all of them.
        mask = torch.ones(len(media), 3000, dtype=torch.long)
        return {"input_features": features.input_features, "feature_attention_mask": mask}, [
            750
        ] * len(media)
