"""The transformers that the launcher ships for the trainer alone, so that a vendor's image needs only its torch."""

import importlib.metadata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yeto.families import ADAPTERS_TRANSFORMERS, is_packable, trains_packed
from yeto.hardware.versions import LOWEST_TRANSFORMERS, series
from yeto.pool.deploy.bundles import Bundle
from yeto.pool.deploy.wheels import Platform, bundle_of
from yeto.pool.preflight.inspection import NodeInfo

TESTED = "5.27.1"


def shipped_version() -> str:
    """This machine's if that is a later release, since the plan counted the model with it."""
    try:
        own = importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        return TESTED
    return own if series(own) > series(TESTED) and own.replace(".", "").isdigit() else TESTED


def _shortcoming(info: NodeInfo, config: dict[str, Any] | None) -> str | None:
    version = info.packages.get("transformers")
    if version is None:
        return "no transformers"
    needs_adapters = config is not None and trains_packed(config) and not is_packable(config)
    if series(version) < (ADAPTERS_TRANSFORMERS if needs_adapters else LOWEST_TRANSFORMERS):
        return f"transformers {version}, which is too old for this job"
    if (
        config
        and info.model_types
        and config.get("model_type") not in info.model_types
        and version != shipped_version()
    ):
        return f"transformers {version}, which does not know {config.get('model_type')}"
    return None


def reason_to_ship(trainer_nodes: Sequence[NodeInfo], config: dict[str, Any] | None) -> str | None:
    """What the trainer's nodes have, if it will not do. If one needs the launcher's, all get it."""
    for info in trainer_nodes:
        shortcoming = _shortcoming(info, config)
        if shortcoming:
            return shortcoming
    if len({info.packages["transformers"] for info in trainer_nodes}) > 1:
        return "differing versions of transformers"
    return None


def transformers_bundle(platform: Platform, wheelhouse: Path | None) -> Bundle | None:
    """With those of its dependencies that the node lacks or has too old. torch is not among them."""
    return bundle_of("transformers", [f"transformers=={shipped_version()}"], platform, wheelhouse)
