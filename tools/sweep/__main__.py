"""`python -m tools.sweep [--write] [TYPE ...]`. It exits with 1 if any architecture is wrong.

`--write` renews the shipped table and the manual's. Without it, an entry that is stale counts as wrong.
"""

import argparse
import dataclasses
import functools
import json
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import transformers

from tools.runs import ROOT
from tools.sweep.comparison import fault_of
from tools.sweep.configs import model_types
from tools.sweep.outcomes import Outcome, be_quiet, check_architecture
from tools.sweep.page import PAGE, page_with
from yeto.families.table import TABLE_FILE, Architecture, architectures, read_table

_PORTION = 24
"""Architectures on the disk at once, and in the life of a process."""


def _in_parallel(function: Callable[[str], Any], names: Sequence[str]) -> list[Any]:
    with multiprocessing.get_context("fork").Pool(2, be_quiet) as pool:
        return pool.map(function, names, chunksize=1)


def _check(scratch: Path, model_type: str) -> Outcome:
    return check_architecture(model_type, scratch / model_type / "base")


def _verify(scratch: Path, model_type: str) -> str | None:
    architectures().clear()
    architectures().update(read_table(scratch / "architectures.json"))
    return fault_of(scratch / model_type)


def _entries(outcomes: list[Outcome]) -> dict[str, Architecture]:
    """A model with a tower speaks for its language model only if that does not also come alone."""
    alone = set(model_types())
    entries = {outcome.text_type: outcome.architecture for outcome in outcomes if outcome.text_type not in alone}
    return entries | {outcome.model_type: outcome.architecture for outcome in outcomes}


def _structure(architecture: Architecture | None) -> Architecture | None:
    """Without the model check's results, some of which hang on a tie that another processor breaks differently."""
    return architecture and dataclasses.replace(architecture, off=[], refusal=architecture.refusal and "refused")


def _table_text(entries: dict[str, Architecture]) -> str:
    """A line for each."""
    usual = dataclasses.asdict(Architecture())
    lines = []
    for name, architecture in sorted(entries.items()):
        fields = {key: value for key, value in dataclasses.asdict(architecture).items() if value != usual[key]}
        lines.append(f"{json.dumps(name)}: {json.dumps(fields)}")
    body = ",\n".join(lines)
    return f'{{"transformers": "{transformers.__version__}", "architectures": {{\n{body}\n}}}}\n'


def _sweep(names: Sequence[str], scratch: Path) -> tuple[list[Outcome], dict[str, str]]:
    """The outcomes, and the faults of those that passed their model check and are wrong."""
    outcomes = _in_parallel(functools.partial(_check, scratch), names)
    passed = [outcome.model_type for outcome in outcomes if not outcome.architecture.refusal]
    (scratch / "architectures.json").write_text(_table_text(_entries(outcomes)))
    (scratch / "passed.json").write_text(json.dumps(passed))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run([*torchrun, "-m", "tools.sweep.training", scratch], cwd=ROOT, check=True, timeout=600)
    faults = _in_parallel(functools.partial(_verify, scratch), passed)
    return outcomes, {name: fault for name, fault in zip(passed, faults, strict=True) if fault}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    names = options.types or model_types()
    outcomes: list[Outcome] = []
    faults: dict[str, str] = {}
    for start in range(0, len(names), _PORTION):
        with tempfile.TemporaryDirectory(prefix="yeto-sweep-") as scratch:
            new_outcomes, new_faults = _sweep(names[start : start + _PORTION], Path(scratch))
        outcomes += new_outcomes
        faults |= new_faults
        for outcome in new_outcomes:
            name = outcome.model_type
            refusal = outcome.architecture.refusal
            verdict = f"refused: {refusal}" if refusal else "right"
            print(f"{name}: {f'WRONG: {faults[name]}' if name in faults else verdict}", flush=True)

    shipped = read_table(TABLE_FILE)
    entries = _entries(outcomes)
    if options.write:
        entries = shipped | entries if options.types else entries
        TABLE_FILE.write_text(_table_text(entries))
        PAGE.write_text(page_with({name: entries[name] for name in model_types()}))
    elif json.loads(TABLE_FILE.read_text())["transformers"] == transformers.__version__:
        stale = [name for name, entry in entries.items() if _structure(entry) != _structure(shipped.get(name))]
        faults |= dict.fromkeys(stale, "its shipped entry is stale. Run this with --write")
    if faults:
        sys.exit("\n".join(f"{name} is wrong: {fault}" for name, fault in faults.items()))


if __name__ == "__main__":
    main()
