"""Reads folders of Harbor tasks into rows, without Harbor. It follows version 1.4 of `task.toml`."""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from yeto.config.files.schema import matching_paths
from yeto.config.files.text import read_text, script_fault
from yeto.config.harbor import harbor_path, source_of
from yeto.errors import BadInput
from yeto.tasks.harbor.archive import CannotPack, packed
from yeto.tasks.harbor.task import Phase, Task

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

BROKEN = "broken Harbor tasks"
"""The reason under which they are counted as left out."""
_TASKS_NAMED = 50
_TEXT_MIB = 1
_MARKS = ("task.toml", "instruction.md")
_UNSUPPORTED = {
    "": ("steps",),
    "environment": ("gpus", "tpu", "mcp_servers", "skills_dir", "allowed_hosts"),
    "agent": ("allowed_hosts",),
    "verifier": ("environment", "collect", "allowed_hosts"),
}
_VARIABLE = re.compile(r"\$\{(?P<name>[^}:]+)(:-(?P<default>[^}]*))?\}")
_CANARY = re.compile(r"\A(\s*(<!--|#)[^\n]*canary[^\n]*\n)+", re.IGNORECASE)


class _Broken(Exception):
    """The task is left out."""


class _Unsupported(Exception):
    """The launch is refused."""


def named(lines: Sequence[str]) -> list[str]:
    more = [f"So it is with {len(lines) - _TASKS_NAMED:,} more tasks."] if lines[_TASKS_NAMED:] else []
    return [*lines[:_TASKS_NAMED], *more]


def _task_folders(folder: Path) -> list[Path]:
    """Harbor's own downloads lie one level deeper."""
    if any((folder / mark).exists() for mark in _MARKS):
        return [folder]
    inner = sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
    return [task for path in inner if path.resolve() not in path.absolute().parents for task in _task_folders(path)]


def _size_mb(environment: dict[str, Any], name: str) -> Any:
    """Old tasks write `memory = "2G"`."""
    old = re.fullmatch(r"([0-9.]+) *([KMG])I?B?", str(environment.get(name, "")).upper())
    return int(float(old[1]) * {"K": 2**-10, "M": 1, "G": 2**10}[old[2]]) if old else environment.get(f"{name}_mb")


def _variables(table: dict[str, Any]) -> dict[str, str]:
    """Harbor fills `${NAME}` from the host's variables, where the store's keys are. Here only its default counts."""

    def default(match: re.Match[str]) -> str:
        if match["default"] is None:
            raise _Unsupported(f"the node's variable {match['name']} in `env`")
        return match["default"]

    return {name: _VARIABLE.sub(default, str(value)) for name, value in table.get("env", {}).items()}


def _network_modes(config: dict[str, Any]) -> set[str]:
    environment = config.get("environment", {})
    usual = environment.get("network_mode") or ("public" if environment.get("allow_internet", True) else "no-network")
    return {config.get(phase, {}).get("network_mode") or usual for phase in ("agent", "verifier")}


def _require_supported(folder: Path, config: dict[str, Any]) -> None:
    features = [
        f"`{table}.{key}`".replace("`.", "`")
        for table, keys in _UNSUPPORTED.items()
        for key in keys
        if (config.get(table, {}) if table else config).get(key)
    ]
    features += [f"the Compose file {file.name}" for file in (folder / "environment").glob("*compose.y*ml")]
    if config.get("verifier", {}).get("environment_mode", "shared") != "shared":
        features.append("`verifier.environment_mode`")
    if config.get("environment", {}).get("os", "linux").lower() != "linux":
        features.append("`environment.os`")
    modes = _network_modes(config)
    if len(modes) > 1:
        features.append("a `network_mode` for each phase")
    features += [f"`network_mode = {mode}`" for mode in sorted(modes - {"public", "no-network"})]
    if features:
        raise _Unsupported(", ".join(features))


def _require_unix_line_ends(folder: Path, script: str) -> None:
    fault = script_fault(folder / script)
    if fault:
        raise _Broken(f"its {script} {fault}")


def _phase(table: dict[str, Any], files: str = "") -> Phase:
    user = None if table.get("user") is None else str(table["user"])
    return Phase(timeout_s=table.get("timeout_sec"), user=user, env=_variables(table), files=files)


def _task_of(folder: Path, config: dict[str, Any]) -> Task:
    _require_supported(folder, config)
    environment = config.get("environment", {})
    image = environment.get("docker_image")
    if image and image.startswith("-"):
        raise _Broken("its docker_image begins with a dash")
    if not image and not (folder / "environment/Dockerfile").is_file():
        raise _Broken("it has no environment/Dockerfile and no docker_image")
    if not (folder / "tests/test.sh").is_file():
        raise _Broken("it has no tests/test.sh")
    _require_unix_line_ends(folder, "tests/test.sh")
    has_solution = (folder / "solution/solve.sh").is_file()
    if has_solution:
        _require_unix_line_ends(folder, "solution/solve.sh")
    return Task(
        name=folder.name,
        image=image,
        context="" if image else packed(folder / "environment", folder),
        build_timeout_s=environment.get("build_timeout_sec", 600),
        cpus=environment.get("cpus"),
        memory_mb=_size_mb(environment, "memory"),
        storage_mb=_size_mb(environment, "storage"),
        workdir=environment.get("workdir"),
        env=_variables(environment),
        allows_network=_network_modes(config) == {"public"},
        healthcheck=environment.get("healthcheck"),
        agent=_phase(config.get("agent", {})),
        verifier=_phase(config.get("verifier", {}), packed(folder / "tests", folder)),
        solution=_phase(config.get("solution", {}), packed(folder / "solution", folder) if has_solution else ""),
    )


def _read_task(folder: Path) -> tuple[str, Task]:
    """Returns its instruction too."""
    try:
        task = _task_of(folder, tomllib.loads(read_text(folder / "task.toml", _TEXT_MIB)))
        if not (folder / "instruction.md").resolve().is_relative_to(folder.resolve()):
            raise _Unsupported("a link that leads out of the task, instruction.md")
        instruction = _CANARY.sub("", read_text(folder / "instruction.md", _TEXT_MIB)).strip()
    except OSError as error:
        raise _Broken(f"its {Path(error.filename).name} cannot be read ({error.strerror})") from None
    except CannotPack as error:
        raise _Unsupported(error) from None
    except ValidationError as error:
        fault = error.errors()[0]
        raise _Broken(f"its task.toml has a wrong {fault['loc'][-1]} ({fault['msg']})") from None
    except BadInput as error:
        raise _Broken(str(error).removeprefix(f"{folder}/").removesuffix(".")) from None
    except (ValueError, TypeError, AttributeError) as error:
        raise _Broken(f"its task.toml is not valid ({error})") from None
    if not instruction:
        raise _Broken("its instruction.md is empty")
    return instruction, task


def _folders_of(name: str) -> list[Path]:
    path = harbor_path(name)
    tops = [Path(path)] if Path(path).exists() else list(map(Path, matching_paths(path)))
    if not tops:
        raise BadInput(f"{path}: there is no such folder. Correct the job; the path is relative to the job file.")
    folders = [task for top in tops if top.is_dir() for task in _task_folders(top)]
    if not folders:
        raise BadInput(
            f"{path}: has no Harbor task, which is a folder with task.toml and instruction.md. "
            "Correct the job; the path is relative to the job file."
        )
    return folders


def harbor_rows(
    names: Sequence[str], system: str | None, left_out: Counter[str], warnings: list[str], label: str = ""
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each task's row, with its folder. Broken ones are counted in `left_out`, and named in `warnings`."""
    unsupported: list[str] = []
    for name in names:
        broken = []
        folders = _folders_of(name)
        for folder in folders:
            try:
                instruction, task = _read_task(folder)
            except _Broken as cause:
                broken.append(f"{folder}: {cause}. The task is left out.")
                continue
            except _Unsupported as features:
                unsupported.append(f"{folder}: has {features}, which yeto does not support.")
                continue
            messages = [{"role": "system", "content": system}] if system else []
            messages.append({"role": "user", "content": instruction})
            row = {"messages": messages, "ground_truth": task.as_truth(), "data_source": source_of(name)}
            yield str(folder), row | {"extra_info": {"task": task.name}}
        if len(broken) == len(folders):
            raise BadInput("\n".join([*named(broken), f"{harbor_path(name)}: no task is left. Mend them."]))
        if broken:
            left_out[label + BROKEN] += len(broken)
            warnings += named(broken)
    if unsupported:
        raise BadInput("\n".join([*named(unsupported), "Change these tasks, or move them out of the folder."]))
