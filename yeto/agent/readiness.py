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
    count_model: bool = False
    checkpoints: str | None = None
    folders: dict[str, FolderSource] = Field(default_factory=dict)
    formats: list[Format] = Field(default_factory=list)


class ReadinessReport(Part):
    problem: str | None = None
    folders: dict[str, str] = Field(default_factory=dict)
    """Those that the node has, with their paths."""
    config: dict[str, Any] | None = None
    """The model's."""
    census: ParameterShapes | None = None


def _check_store(address: StoreAddress, witness: str) -> None:
    store = open_store(address, COMMAND_PATIENCE)
    if store.get(witness) is None:
        fix = (
            "Mount it at the same path on every node, or use s3:// or oss://."
            if address.scheme == "file"
            else "Check its endpoint."
        )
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


def answer(questions: ReadinessRequest) -> ReadinessReport:
    if questions.store is None:
        return ReadinessReport()
    _check_store(questions.store, questions.witness)
    if questions.trial:
        asyncio.run(try_functions(*questions.trial))
    if questions.checkpoints and not os.access(questions.checkpoints, os.W_OK | os.X_OK):
        raise BadInput(
            f"It cannot write to checkpoint.store, {questions.checkpoints}. Make that folder, and mount it there."
        )
    store = open_store(questions.store, WORKER_PATIENCE)
    cache = Path(questions.work_dir, "models")
    found = {name: path for name, source in questions.folders.items() if (path := _find(source, store, cache))}
    config = census = None
    if found and found.keys() == questions.folders.keys():
        source = Source.open(found["model"], found.get("awq"))
        release_layouts(source, questions.formats, found.get("template"))
        config = source.config
        census = read_parameter_shapes(config, Path(questions.work_dir, "censuses")) if questions.count_model else None
    return ReadinessReport(folders={name: str(path) for name, path in found.items()}, config=config, census=census)


if __name__ == "__main__":
    try:
        answers = answer(ReadinessRequest.model_validate_json(sys.stdin.read()))
    except (YetoError, OSError) as error:
        answers = ReadinessReport(problem=str(error))
    print("\n" + answers.model_dump_json())
