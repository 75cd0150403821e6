"""A job's inputs, read and checked on this machine before any node is dialled."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from yeto.config.job import Job
from yeto.config.nodes import Inventory
from yeto.errors import BadInput
from yeto.exchange.folders import FolderSource, fingerprint
from yeto.exchange.prompts import EncodedRows
from yeto.plan.formats import require_trainable
from yeto.quant import hub
from yeto.quant.checkpoint import read_config, read_json_object
from yeto.quant.source import Source
from yeto.tasks.dataset import read_rows
from yeto.tasks.reward_files import reward_files, split_reward
from yeto.tasks.rewards import RewardFailed, try_reward


@dataclass
class Inputs:
    job: Job
    rows: EncodedRows
    reward_files: dict[str, bytes]
    folders: dict[str, FolderSource] = field(default_factory=dict)
    config: dict[str, Any] | None = None
    """The model's. None while only the nodes have it."""
    deferred: list[str] = field(default_factory=list)
    """Checks that this machine can't make, and leaves to the preflight."""


def read_inputs(job: Job, inventory: Inventory) -> Inputs:
    reward_file, _ = split_reward(job.reward)
    inputs = Inputs(job, EncodedRows(read_rows(Path(job.data))), reward_files(reward_file) if reward_file else {})
    _check_reward(inputs, inventory)
    for key, name in {"model": job.model, "template": job.release.template, "awq": job.release.awq}.items():
        if name:
            _find_folder(inputs, inventory, key, name)
    return inputs


def _all_here(inventory: Inventory, role: str) -> bool:
    nodes = [member.node for island in inventory.islands if island.role == role for member in island.members]
    return all(node.is_local and node.runtime == "host" and not node.python for node in nodes)


def _check_reward(inputs: Inputs, inventory: Inventory) -> None:
    job = inputs.job
    try:
        asyncio.run(try_reward(job.reward, inputs.rows.first(), job.rollout.reward_timeout_s))
    except RewardFailed as failure:
        if not failure.lacks_module or _all_here(inventory, "sampler"):
            raise BadInput(
                f"The reward {job.reward} fails on the first row of {job.data}: {failure}\n"
                "It is called by keyword, with data_source, solution_str, ground_truth and extra_info."
            ) from None
        inputs.deferred.append(f"the reward, which needs a module that this machine lacks ({failure})")


def _find_folder(inputs: Inputs, inventory: Inventory, key: str, name: str) -> None:
    folder = Path(name)
    if not folder.is_absolute():
        if not hub.is_hub_name(name):
            raise BadInput(
                f"The model {name!r} is neither a folder beside the job file nor a hub name. Correct `model`."
            )
        folder = hub.fetch(name, weights=False)
        inputs.folders[key] = FolderSource(name=name, on_hub=True, identity=folder.name)
    elif folder.exists() or _all_here(inventory, "trainer"):
        if not folder.is_dir():
            raise BadInput(f"{folder}: is not a folder. Correct `{key}` in the job.")
        inputs.folders[key] = FolderSource(name=name, identity=fingerprint(folder))
        if key == "model":
            Source.open(folder)
    else:
        inputs.folders[key] = FolderSource(name=name)
        inputs.deferred.append(f"the {key} {name}, which is not on this machine and must be on the trainer's nodes")
        return
    if key == "model":
        inputs.config = read_config(folder)
        require_trainable(inputs.job, inputs.config)
        _require_chat_template(name, folder)


def _require_chat_template(name: str, folder: Path) -> None:
    settings = folder / "tokenizer_config.json"
    if not any(folder.glob("chat_template.*")) and not (
        settings.exists() and read_json_object(settings).get("chat_template")
    ):
        raise BadInput(
            f"{name}: has no tokenizer with a chat template. Use an instruct model, or add chat_template.jinja."
        )
