"""What a failing judge costs a run, and what slow environments cost an engine."""

import argparse
import json
import random
import statistics
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tools.runs import MODEL, ROOT, launch, report
from yeto import api

JUDGE = """
import urllib.request

def score():
    direct = urllib.request.build_opener(urllib.request.ProxyHandler(dict()))
    return float(direct.open("http://127.0.0.1:PORT").read())
"""
SLOW = """
import time

class Slow:
    def __init__(self, row, seconds, log):
        self.seconds = seconds
        self.log = log
        self.note()

    def note(self):
        with open(self.log, "a") as log:
            print(time.time(), file=log)

    def step(self, message):
        self.note()
        time.sleep(self.seconds)
        return {"messages": "Go on."}
"""


class Judge(BaseHTTPRequestHandler):
    """It refuses one call in ten, and every call until `down_until`."""

    down_until = 0.0
    chance = random.Random(0)

    def do_GET(self) -> None:
        refuses = self.chance.random() < 0.1 or time.monotonic() < self.down_until
        self.send_response(503 if refuses else 200)
        self.end_headers()
        self.wfile.write(str(self.chance.random()).encode())

    def log_message(self, *_: object) -> None:
        pass


def write_inventory(folder: Path, job: dict[str, object]) -> Path:
    (folder / "job.yaml").write_text(json.dumps({"model": MODEL, "data": str(ROOT / "inventories/sums.jsonl"), **job}))
    (folder / "nodes.yaml").write_text((ROOT / "inventories/local.yaml").read_text())
    return folder / "nodes.yaml"


def judge(folder: Path) -> None:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Judge)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    (folder / "judge.py").write_text(JUDGE.replace("PORT", str(server.server_port)))
    job = {"reward": "judge.py:score", "steps": 8, "rollout": {"max_new_tokens": 2}, "trainer": {"train_layers": 1}}
    inventory = write_inventory(folder, job)

    def go_down(step: int) -> None:
        if step == 2:
            Judge.down_until = time.monotonic() + 60

    outcome = launch(inventory, {}, after_step=go_down)
    server.shutdown()
    report(
        "judge",
        groups=8 * len(outcome.metrics),
        dropped=api.status(node_inventory=inventory)["dropped"],
        calls=sum(record.get("calls/reward", 0) for record in outcome.metrics),
        failures=sum(record.get("failures/reward", 0) for record in outcome.metrics),
        longest_step_s=max(outcome.column("timing_s/step")),
    )


def turns_per_second(folder: Path, seconds: float) -> float:
    """From the first episode's start to the last turn, through `yeto rl eval`."""
    log = folder / "times"
    log.unlink(missing_ok=True)
    (folder / "slow.py").write_text(SLOW)
    job = {
        "environment": "slow.py:Slow",
        "environment_options": {"seconds": seconds, "log": str(log)},
        "rollout": {"max_turn_tokens": 8},
        "tools": {"max_turns": 3},
        "validation": {"hold_out": 64, "answers_per_prompt": 2, "temperature": 1},
    }
    result = api.evaluate(write_inventory(folder, job), format="w8a8")
    times = list(map(float, log.read_text().split()))
    return float(result["answers"] * result["turns/mean"] / (max(times) - min(times)))


def slow_steps(folder: Path, pairs: int) -> None:
    rates = [(turns_per_second(folder, 0), turns_per_second(folder, 1)) for _ in range(pairs)]
    report("slow steps", turns_per_second=rates, ratio=statistics.median(slow / quick for quick, slow in rates))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["judge", "slow-steps"])
    parser.add_argument("--pairs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.part == "judge":
            judge(Path(scratch))
        else:
            slow_steps(Path(scratch), options.pairs)


if __name__ == "__main__":
    main()
