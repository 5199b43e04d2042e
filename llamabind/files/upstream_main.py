"""Runs one of llama.cpp's conversion scripts, and prevents it from running a repository's code.

Usage: python upstream_main.py SCRIPT ARGUMENT... Several of the scripts pass `trust_remote_code=True`.
"""

import functools
import importlib
import json
import os
import runpy
import sys
from typing import Any


def _without_remote_code(load: Any, *arguments: Any, **options: Any) -> Any:
    return load(*arguments, **options | {"trust_remote_code": False})


def _refuse(*arguments: Any, **options: Any) -> None:
    raise RuntimeError("This model needs code from its repository, which llamabind never runs.")


def _patch_gpt2() -> None:
    """The scripts are meant to skip GPT-2's stored attention masks, but fail on them."""
    kind = importlib.import_module("conversion.gpt2").GPT2Model
    theirs = kind.modify_tensors

    def without_masks(self: Any, data: Any, name: str, layer: int | None) -> Any:
        is_mask = name.endswith((".attn.bias", ".attn.masked_bias"))
        return [] if is_mask else theirs(self, data, name, layer)

    kind.modify_tensors = without_masks


def _patch_bert() -> None:
    """Multilingual BERTs have XLM-RoBERTa's tokenizer, which the scripts do not expect in a BERT."""
    kind = importlib.import_module("conversion.bert").BertModel
    theirs = kind.set_vocab

    def by_tokenizer(self: Any) -> None:
        file = self.dir_model / "tokenizer.json"
        model = json.loads(file.read_bytes())["model"] if file.exists() else {}
        if model.get("type") == "Unigram" or isinstance(model.get("vocab"), list):
            self._xlmroberta_set_vocab()
        else:
            theirs(self)

    kind.set_vocab = by_tokenizer


def _patch_qwen() -> None:
    """transformers saves a fine-tune without its MTP layers, but the scripts still expect them."""
    kind = vars(importlib.import_module("conversion.qwen"))["_QwenMtpMixin"]
    theirs = kind.index_tensors

    def detecting_mtp(self: Any, *arguments: Any, **options: Any) -> Any:
        tensors = theirs(self, *arguments, **options)
        type(self).no_mtp = self.no_mtp or not self.opt_num_mtp_layers
        return tensors

    kind.index_tensors = detecting_mtp


def main() -> None:
    sys.argv = sys.argv[1:]
    scripts = os.path.dirname(sys.argv[0])
    sys.path[:1] = [scripts, os.path.join(scripts, "gguf-py")]  # in place of this file's folder
    transformers = importlib.import_module("transformers")
    for kind in (transformers.AutoConfig, transformers.AutoTokenizer):
        kind.from_pretrained = functools.partial(_without_remote_code, kind.from_pretrained)
    loader: Any = importlib.import_module("transformers.dynamic_module_utils")
    loader.get_cached_module_file = loader.get_class_in_module = _refuse
    _patch_gpt2()
    _patch_bert()
    _patch_qwen()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
