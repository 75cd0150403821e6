"""Watches this node's cards, and their links, while the run goes on."""

import subprocess
import threading
import time
from typing import Any

from yeto.exchange.nodes.assignment import CardWatch
from yeto.hardware.health import card_commands, cards_from, check_link, is_faulty, link_commands, retry_commands
from yeto.hardware.smi import CardToolError

BAD_CHECKS = 2
GOOD_CHECKS = 3
"""The checks in a row before a node is quarantined and before it comes back. One bad reading may be the tool's."""


def _output(command: list[str]) -> dict[str, Any]:
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        is_missing = isinstance(error, FileNotFoundError)
        return {"status": None, "missing": is_missing, "output": f"{command[0]} gave no answer: {error}"}
    return {"status": done.returncode, "output": done.stdout.decode(errors="replace")}


def find_fault(watch: CardWatch) -> str | None:
    outputs = list(map(_output, card_commands(watch.family)))
    outputs += map(_output, retry_commands(watch.family, outputs))
    try:
        cards = {card.index: card for card in cards_from(watch.family, outputs)}
    except CardToolError as error:
        if watch.in_container and "NVML: Unknown Error" in str(error):
            return (
                f"{error}\nThe container has lost its cards, as it does after `systemctl daemon-reload`. "
                "Launch the run again, which makes the container anew."
            )
        return str(error)
    for index in watch.cards:
        if index not in cards:
            return f"Card {index} is gone."
        if watch.health and is_faulty(cards[index]):
            return f"Card {index} is unhealthy: {cards[index].health}."
        if watch.links:
            problem, _ = check_link(cards[index], [_output(command) for command in link_commands(cards[index])])
            if problem:
                return problem
    return None


class CardWatcher:
    def __init__(self, watch: CardWatch | None, interval_s: float) -> None:
        self._recent: list[str | None] = []
        if watch:
            threading.Thread(target=self._watch, args=(watch, interval_s), daemon=True).start()

    def _watch(self, watch: CardWatch, interval_s: float) -> None:
        while True:
            time.sleep(interval_s)
            self._recent = [*self._recent[1 - GOOD_CHECKS :], find_fault(watch)]

    @property
    def fault(self) -> str | None:
        last = self._recent[-BAD_CHECKS:]
        return last[-1] if len(last) == BAD_CHECKS and all(last) else None

    @property
    def are_well(self) -> bool:
        return self._recent == [None] * GOOD_CHECKS
