"""Checkpoints by their name on the Hugging Face hub."""

import os
import re
import textwrap
from pathlib import Path

from yeto.errors import BadInput, quoted
from yeto.quant.checkpoint import COMPANIONS, CONFIG, INDEX


def is_hub_name(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII) is not None and not Path(name).exists()


def fetch(name: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """The model's folder in the hub's cache, which is named after its commit. Offline, the cached copy serves."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not weights or not os.isatty(2):
        disable_progress_bars()
    wanted = [CONFIG, *COMPANIONS, *([INDEX, "*.safetensors"] if weights else [])]
    try:
        unwanted = ["onnx/*", "original/*", "consolidated*"]
        # The commit is the one that the config came from, as in transformers. A mirror of the hub may describe a
        # repository by a newer commit than the one whose files it holds.
        commit = Path(hf_hub_download(name, CONFIG, revision=revision)).parent.name
        return Path(snapshot_download(name, revision=commit, allow_patterns=wanted, ignore_patterns=unwanted))
    except Exception as error:  # the hub's errors share no base class from one version to the next
        cause = textwrap.shorten(str(error), 200, placeholder=" ...")
        raise BadInput(
            f"The model {quoted(name)} is no folder here, and the hub did not give it: {cause} "
            "Check the name or path and the network, or set HF_TOKEN for a gated model."
        ) from None


def locate(model: str | Path) -> Path:
    """The folder of a model that is given as a path or a hub name."""
    return fetch(model) if isinstance(model, str) and is_hub_name(model) else Path(model).expanduser()
