import json
import re
import shutil

from huggingface_hub import hf_hub_download, model_info

import llamabind as lb

WANTED = re.compile(
    r"(1_Pooling/|sentence_bert_|tokenizer_)?config\.json|vocab\.txt|model\.safetensors"
    r"|(config_sentence_transformers|modules|special_tokens_map|tokenizer)\.json"
)


def copied(name, folder, changes):
    """A hub checkpoint with these keys set in its JSON files."""
    # A file at a time, since not every mirror has the listing that snapshot_download asks for.
    for file in (sibling.rfilename for sibling in model_info(name).siblings):
        if WANTED.fullmatch(file):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(hf_hub_download(name, file), folder / file)
    for file, keys in changes.items():
        path = folder / file
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))
    return folder


def edited(name, folder, changes):
    return lb.convert(copied(name, folder / "source", changes), folder / "m.gguf")
