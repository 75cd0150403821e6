"""The sweep's first half: a tiny copy of one architecture, its entry in the table, and its model check."""

import dataclasses
import warnings
from pathlib import Path

import torch
import transformers

from tools.sweep.configs import config_of
from tools.sweep.learning import learn
from yeto.families.table import Architecture, architectures
from yeto.model_check.tiny import NoTinyCopy, cause_of, write_tiny_copy
from yeto.model_check.verdict import ModelRefused, try_modes
from yeto.quant.files.checkpoint import read_config


@dataclasses.dataclass
class Outcome:
    model_type: str
    text_type: str
    architecture: Architecture


def be_quiet() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()


def check_architecture(model_type: str, folder: Path) -> Outcome:
    """The tiny checkpoint stays in `folder`."""
    try:
        write_tiny_copy(config_of(model_type), folder)
    except NoTinyCopy as reason:
        return Outcome(model_type, model_type, Architecture(refusal=str(reason)))
    except Exception as error:  # a config class may raise anything
        refusal = f"transformers cannot make its default config ({cause_of(error)})"
        return Outcome(model_type, model_type, Architecture(refusal=refusal))
    text_type = (read_config(folder).get("text_config") or {}).get("model_type", model_type)
    architectures().clear()  # nothing is taken from the last sweep
    try:
        architecture = architectures()[text_type] = learn(folder)
    except Exception as error:
        return Outcome(model_type, text_type, Architecture(refusal=f"yeto cannot build it ({cause_of(error)})"))
    try:
        reasons = try_modes(folder)
    except ModelRefused as refusal:
        return Outcome(model_type, text_type, dataclasses.replace(architecture, refusal=str(refusal)))
    return Outcome(model_type, text_type, dataclasses.replace(architecture, off=sorted(reasons)))
