"""Docker 18.09's command line, on a node whose NPUs each serve only the first container that has them.

A container is a process group, and a file in the folder $FAKE_DOCKER. The stand-in for npu-smi reads $FAKE_CARDS.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

STATE = Path(os.environ["FAKE_DOCKER"])


def is_alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


def containers():
    known = {file.stem: json.loads(file.read_text()) for file in STATE.glob("*.container")}
    return {name: container for name, container in known.items() if is_alive(container["pid"])}


def run(words):
    parser = argparse.ArgumentParser(prog="docker run", allow_abbrev=False)
    for flag in ("--rm", "-i", "--detach"):
        parser.add_argument(flag, action="store_true")
    for flag in ("--network", "--ipc", "--label", "--device", "-v", "-e", "--ulimit", "--user", "--group-add"):
        parser.add_argument(flag, action="append", default=[])
    parser.add_argument("--entrypoint")
    parser.add_argument("image")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args(words)
    cards = {device for device in options.device if device.removeprefix("/dev/davinci").isdigit()}
    is_held = any(cards & set(other["cards"]) for other in containers().values())
    env = {"FAKE_CARDS": "held" if is_held else str(len(cards))}
    env |= dict(setting.split("=", 1) for setting in options.e if "=" in setting)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL) if options.detach else {}
    command = [options.entrypoint, *options.command]
    process = subprocess.Popen(command, env=os.environ | env, start_new_session=True, **streams)
    note = STATE / uuid.uuid4().hex
    note.write_text(json.dumps({"pid": process.pid, "labels": options.label, "cards": sorted(cards), "env": env}))
    note.rename(note.with_suffix(".container"))
    return 0 if options.detach else process.wait()


def main(verb, *words):
    with (STATE / "calls").open("a") as log:
        print(json.dumps([verb, *words]), file=log)
    if verb == "run":
        return run(words)
    if verb == "image" and (STATE / "refusal").exists():
        return (STATE / "refusal").read_text()
    if verb == "ps":
        wanted = {word.removeprefix("label=") for word in words if word.startswith("label=")}
        print(*(name for name, container in containers().items() if wanted <= set(container["labels"])), sep="\n")
    if verb == "inspect":
        print(dict(label.split("=") for label in containers()[words[-1]]["labels"]).get("yeto.launch", ""))
    if verb == "exec":
        at = next(at for at, word in enumerate(words) if word in containers())
        return subprocess.call(words[at + 1 :], env=os.environ | containers()[words[at]]["env"])
    if verb == "kill" and words[0] in containers():
        os.killpg(containers()[words[0]]["pid"], signal.SIGKILL)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
