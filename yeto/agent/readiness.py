"""The checks that need yeto's code on the node: the store as seen from there, the reward, and the model's files."""

import asyncio
import os
import socket
import sys
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field

from yeto.config.job import Format, Job
from yeto.config.store_address import StoreAddress
from yeto.errors import BadInput, YetoError
from yeto.exchange.assignment import with_packages
from yeto.exchange.folders import FolderSource, download_folder, fingerprint
from yeto.exchange.parameter_shapes import ParameterShapes, read_parameter_shapes
from yeto.exchange.prompts import Row
from yeto.exchange.records import Part
from yeto.quant import hub
from yeto.quant.convert import release_layouts
from yeto.quant.source import Source
from yeto.store.base import Store
from yeto.store.opening import COMMAND_PATIENCE, WORKER_PATIENCE, open_store
from yeto.tasks.smoke_test import try_functions


class ReadinessRequest(Part):
    work_dir: str
    store: StoreAddress | None = None
    witness: str = ""
    """A key that the launcher has just written."""
    trial: tuple[Job, dict[str, str], list[Row]] | None = None
    trains: bool = True
    """Whether the model is one to train, and not one that a sampler serves as it is."""
    count_model: bool = False
    trainer_packages: str | None = None
    checkpoints: str | None = None
    folders: dict[str, FolderSource] = Field(default_factory=dict)
    formats: list[Format] = Field(default_factory=list)


class ReadinessReport(Part):
    problem: str | None = None
    folders: dict[str, str] = Field(default_factory=dict)
    """Those that the node has, with their paths."""
    config: dict[str, Any] | None = None
    """The model's."""
    parameter_shapes: ParameterShapes | None = None


def _check_store(address: StoreAddress, witness: str) -> None:
    store = open_store(address, COMMAND_PATIENCE)
    if store.get(witness) is None:
        fix = "Check its endpoint."
        if address.scheme == "file":
            fix = "Mount it at the same path on every node, or use s3:// or oss://."
        raise BadInput(f"It does not share the store {store.url}: what the launcher wrote there is not visible. {fix}")
    store.put(f"{witness}-{os.urandom(8).hex()}", b"")


def _hub_answers() -> bool:
    """Where packets vanish, the hub's client would wait for minutes."""
    if any(os.environ.get(name) for name in ("HTTPS_PROXY", "https_proxy", "HF_HUB_OFFLINE")):
        return True
    url = urlsplit(os.environ.get("HF_ENDPOINT", "https://huggingface.co"))
    try:
        socket.create_connection((url.hostname, url.port or (80 if url.scheme == "http" else 443)), timeout=3).close()
    except OSError:
        return False
    return True


def _find(source: FolderSource, store: Store, cache: Path) -> Path | None:
    if source.files is not None:
        return download_folder(store, source.files, cache)
    if not source.on_hub:
        path = Path(source.name)
        return path if os.access(path, os.R_OK) and source.identity in (None, fingerprint(path)) else None
    if not _hub_answers():
        os.environ["HF_HUB_OFFLINE"] = "1"
    try:
        folder = hub.fetch(source.name, source.identity)
        Source.open(folder)  # an offline cache may hold only part of it
    except (YetoError, ImportError):
        return None
    return folder


def answer(request: ReadinessRequest) -> ReadinessReport:
    if request.store is None:
        return ReadinessReport()
    _check_store(request.store, request.witness)
    if request.trial:
        asyncio.run(try_functions(*request.trial))
    if request.checkpoints and not os.access(request.checkpoints, os.W_OK | os.X_OK):
        raise BadInput(
            f"It cannot write to checkpoint.store, {request.checkpoints}. Make that folder, and mount it there."
        )

    store = open_store(request.store, WORKER_PATIENCE)
    folders = {}
    for name, folder_source in request.folders.items():
        path = _find(folder_source, store, Path(request.work_dir, "models"))
        if path:
            folders[name] = path
    paths = {name: str(path) for name, path in folders.items()}
    if not folders or folders.keys() != request.folders.keys() or not request.trains:
        return ReadinessReport(folders=paths)

    source = Source.open(folders["model"], folders.get("awq"))
    release_layouts(source, request.formats, folders.get("template"))  # it refuses what the trainer would
    parameter_shapes = None
    if request.count_model:
        if request.trainer_packages:
            sys.path.insert(0, request.trainer_packages)
            os.environ |= with_packages(request.trainer_packages, os.environ)
        parameter_shapes = read_parameter_shapes(source.config, Path(request.work_dir, "censuses"))
    return ReadinessReport(folders=paths, config=source.config, parameter_shapes=parameter_shapes)


if __name__ == "__main__":
    try:
        report = answer(ReadinessRequest.model_validate_json(sys.stdin.read()))
    except (YetoError, OSError) as error:
        report = ReadinessReport(problem=str(error))
    print("\n" + report.model_dump_json())
