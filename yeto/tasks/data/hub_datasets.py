"""The files of a dataset on the Hugging Face hub, named as `hf:ORG/NAME[:CONFIG][:SPLIT]`."""

import os
import re
import textwrap
from pathlib import Path
from typing import Any

import yaml

from yeto.config.job import DATASET_PREFIX
from yeto.errors import BadInput, quoted, some

_ENDINGS = (".parquet", ".jsonl", ".jsonl.gz", ".json", ".json.gz", ".csv", ".csv.gz", ".tsv")
_USUAL_SPLITS = ("train", "validation", "test")
Layout = dict[str, dict[str, list[str]]]
"""By config and by split, the patterns of the files."""


def repository_of(name: str) -> str:
    return name.removeprefix(DATASET_PREFIX).partition(":")[0]


def _download(repository: str, patterns: list[str]) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not os.isatty(2):
        disable_progress_bars()
    try:
        return Path(snapshot_download(repository, repo_type="dataset", allow_patterns=patterns))
    except Exception as error:  # the hub's errors share no base class from one version to the next
        cause = textwrap.shorten(str(error.__cause__ or error), 200, placeholder=" ...")
        raise BadInput(
            f"{repository}: there is no such data file beside the job, and the hub gave no such dataset: {cause} "
            "Correct the job, or set HF_TOKEN for a gated dataset, or name a mirror in HF_ENDPOINT."
        ) from None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _usual_patterns(split: str) -> list[str]:
    forms = (f"{split}*", f"*/{split}*", f"{split}/*", f"*[_-]{split}")
    return [f"{form}{ending}" for form in forms for ending in _ENDINGS]


def _splits_of(config: dict[str, Any]) -> dict[str, list[str]]:
    folder = f"{config['data_dir']}/" if config.get("data_dir") else ""
    if "data_files" not in config:
        return {split: [folder + pattern for pattern in _usual_patterns(split)] for split in _USUAL_SPLITS}
    splits: dict[str, list[str]] = {}
    for entry in _listed(config["data_files"]):
        split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        splits.setdefault(str(split), []).extend(folder + path for path in _listed(paths))
    return splits


def _layout(card: Path) -> Layout:
    """As the head of the dataset's README gives it, with the default config first. Empty if that says nothing."""
    head = re.match(r"\s*---\n(.*?)\n---", card.read_text(encoding="utf-8"), re.DOTALL) if card.exists() else None
    try:
        configs = (yaml.safe_load(head[1]) or {}).get("configs", []) if head else []
        ordered = sorted(configs, key=lambda config: not config.get("default") and config["config_name"] != "default")
        return {str(config["config_name"]): _splits_of(config) for config in ordered}
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise BadInput(f"{card}: its `configs` cannot be read. Download the files, and name them.") from None


def _patterns(name: str, layout: Layout, usual_splits: tuple[str, ...]) -> list[str]:
    _, *choices = filter(None, name.removeprefix(DATASET_PREFIX).split(":"))
    if not layout:
        return _usual_patterns(choices[-1] if choices else usual_splits[-1])
    config = choices.pop(0) if choices and choices[0] in layout else next(iter(layout))
    splits = layout[config]
    split = choices[0] if choices else next((usual for usual in usual_splits if usual in splits), usual_splits[0])
    if split not in splits or choices[1:]:
        raise BadInput(
            f"{name}: has no config or split {quoted(split)}. Its configs are {some(layout, 12)}, and the splits of "
            f"{config} are {some(splits, 12)}. Write {repository_of(name)}:CONFIG:SPLIT."
        )
    return splits[split]


def dataset_files(name: str, *, held_out: bool) -> list[Path]:
    """The default split is `train`, or for held-out rows `validation` or else `test`."""
    repository = repository_of(name)
    layout = _layout(_download(repository, ["README.md"]) / "README.md")
    patterns = _patterns(name, layout, ("validation", "test") if held_out else ("train",))
    folder = _download(repository, patterns)
    files = sorted({file for pattern in patterns for file in folder.glob(re.sub(r"\*\*(?!/)", "**/*", pattern))})
    if not files:
        raise BadInput(
            f"{name}: has no data files of that split. Write {repository}:SPLIT, or download them and name them."
        )
    return [file for file in files if file.is_file()]
