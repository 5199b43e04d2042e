"""How a sentence-transformers checkpoint turns token vectors into one."""

import gguf

from llamabind.files.converter.checkpoint import Checkpoint

_MODES = {
    "mean": "MEAN",
    "mean_tokens": "MEAN",
    "cls": "CLS",
    "cls_token": "CLS",
    "lasttoken": "LAST",
}


def add_pooling(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    for module in checkpoint.json("modules.json"):
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            config = checkpoint.json(f"{module['path']}/config.json")
            modes = [
                key.removeprefix("pooling_mode_")
                for key, on in config.items()
                if key.startswith("pooling_mode_") and on
            ]
            modes = modes or [config.get("pooling_mode")]
            if len(modes) > 1 or modes[0] not in _MODES:
                raise checkpoint.unsupported(f"it pools by {modes}")
            writer.add_pooling_type(gguf.PoolingType[_MODES[modes[0]]])
        elif kind not in ("Transformer", "Normalize"):
            raise checkpoint.unsupported(f"it has a {kind} module")
