"""Converts each script in a folder of verl's examples, and compares what was read with what bash itself passes.

    python -m tools.sweep_verl VERL/examples

Bash runs each script in an empty folder, with no variable set and no program on its PATH but stubs that print their
arguments. So give it only scripts that you trust.
"""

import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from yeto.config.job_file import load_job
from yeto.config.verl.report import convert_script
from yeto.config.verl.script import read_script
from yeto.errors import BadInput

_LAUNCHERS = ("python", "python3", "torchrun", "uv", "ray")
_STUB = """#!{bash}
if [ "$1" = -c ]; then exit 1; fi
[ -e "{record}" ] || case "$*" in *.*=*) printf '%s\\0' "$@" >"{record}" ;; esac
"""
_HELPERS = """
command_not_found_handle() { return 0; }
set() { :; }
source() { :; }
ulimit() { :; }
"""


def passed_by_bash(script: Path, arguments: tuple[str, ...] = ()) -> dict[str, str]:
    """The overrides of the script's first launch. There are none if it ends before that."""
    bash = shutil.which("bash")
    assert bash
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "arguments")
        for name in _LAUNCHERS:
            Path(folder, name).write_text(_STUB.format(bash=bash, record=record))
            Path(folder, name).chmod(0o700)
        Path(folder, "helpers").write_text(_HELPERS)
        env = {"PATH": folder, "HOME": "~", "BASH_ENV": f"{folder}/helpers"}
        subprocess.run([bash, script.resolve(), *arguments], env=env, cwd=folder, capture_output=True, timeout=60)
        words = record.read_text().replace(folder, str(Path.cwd())).split("\0") if record.exists() else []
    pairs = (word.lstrip("+").partition("=") for word in words if not word.startswith("-"))
    return {key: value for key, has_value, value in pairs if has_value and " " not in key}


def wrong_values(script: Path, passed: dict[str, str]) -> list[str]:
    """The keys that were read otherwise than bash passes them, with no doubt."""
    read = read_script(script.read_text())[0].overrides
    mappings = tuple(f"{key}." for key, value in passed.items() if value.strip("'\"").startswith("{"))
    names = {key for key in read.keys() | passed.keys() if not f"{key}.".startswith(mappings)}
    return sorted(key for key in names if key not in read or (read[key].is_known and read[key].text != passed.get(key)))


def _outcome(script: Path) -> tuple[str, str]:
    try:
        text, advice = convert_script(script)
    except BadInput as refusal:
        return "refused", str(refusal).removeprefix(str(script))
    if "Add `" in advice:
        return "converted, with a key to add", ""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.yaml").write_text(text)
        load_job(Path(folder, "job.yaml"))
    return "converted", ""


def main(folder: Path) -> int:
    counts = Counter[str]()
    for script in sorted(folder.rglob("*.sh")):
        passed = passed_by_bash(script) or passed_by_bash(script, ("8", "saved"))  # SFT's ask for two arguments
        wrong = wrong_values(script, passed) if passed else []
        outcome, cause = _outcome(script)
        counts.update({"scripts": 1, outcome: 1, "launched by bash": bool(passed)})
        counts.update({"values": len(passed), "wrong values": len(wrong)})
        if wrong or cause or not passed:
            print(script.relative_to(folder), cause, "" if passed else "(bash reaches no launch)", *wrong)
    print(dict(counts))
    return int(counts["wrong values"] > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
