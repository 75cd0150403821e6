"""The code that comes with a model, which runs only if the job trusts it."""

import fcntl
from pathlib import Path

import transformers
from transformers import dynamic_module_utils

from yeto.errors import BadInput
from yeto.quant.files.checkpoint import read_config


def load_own_code(folder: Path) -> None:
    """Make its classes known to transformers in this process. One that transformers has itself is preferred."""
    config = read_config(folder)
    dynamic_module_utils.init_hf_modules()
    # transformers copies the files to a cache before it imports them, and a rank must not read half of one.
    with Path(dynamic_module_utils.HF_MODULES_CACHE, "yeto.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if config.get("model_type") not in transformers.CONFIG_MAPPING and config.get("auto_map"):
            _register(folder, config["model_type"], config["auto_map"])
        if (folder / "tokenizer_config.json").exists():
            transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)


def _register(folder: Path, model_type: str, references: dict[str, str]) -> None:
    classes = []
    for role in ("AutoConfig", "AutoModelForCausalLM"):
        if role not in references or "--" in references[role]:
            raise BadInput(
                f"{folder}/config.json: `auto_map` names no {role} in this folder. Copy that code here, and name it."
            )
        classes.append(dynamic_module_utils.get_class_from_dynamic_module(references[role], folder))
    config_class, model_class = classes
    transformers.AutoConfig.register(model_type, config_class)
    transformers.AutoModelForCausalLM.register(config_class, model_class)
