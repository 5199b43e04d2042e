"""The optional parts, which a build against another llama.cpp leaves out if they do not compile."""

from collections.abc import Mapping

from llamabind.errors import BackendError

# What each part is for, and the prefixes of its functions' names.
PARTS = {
    "fit": (
        "estimating memory and fitting a model to the GPUs when gpu_layers= is not given",
        ("lb_measure", "lb_fit"),
    ),
    "mtp": ("speculative decoding with MTP", ("lb_mtp_",)),
    "kernels": ("llamabind's CPU kernels", ()),
    "layers": (
        "finding a model's layers and MTP layers",
        ("lb_layer_devices", "lb_has_mtp", "lb_mark_encoder"),
    ),
    "media": ("images and audio", ("lb_projector_", "lb_media_")),
}


def listed(build: Mapping[str, str], key: str) -> list[str]:
    """One of build.json's lists, such as the parts that are "left_out"."""
    return [name for name in build.get(key, "").split(";") if name]


def require(build: Mapping[str, str], part: str) -> None:
    if part in listed(build, "left_out"):
        raise BackendError(
            f"This build lacks the part for {PARTS[part][0]}, which did not compile with its llama.cpp "
            f"({build['source']}). Install again without LLAMABIND_LLAMA_CPP, or with an earlier llama.cpp."
        )


def require_function(build: Mapping[str, str], name: str) -> None:
    for part, (_, prefixes) in PARTS.items():
        if name.startswith(prefixes):
            require(build, part)
