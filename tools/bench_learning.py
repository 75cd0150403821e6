"""The quick start over several seeds: as it is, without the matching grid, on a second task, and at other staleness."""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

from tools.runs import ROOT, launch, report
from yeto.tasks.rewards.built_in import exact_number

SECOND_TASK = object()
ARMS: dict[str, dict[str, object]] = {
    "sums": {},
    "no-grid": {"trainer.match_grid": False},
    "larger": {"data": SECOND_TASK},
    "synchronous": {"rollout.staleness": 0},
    "a-step-ahead": {"rollout.staleness": 1},
}


def second_task(count: int = 464) -> list[dict[str, object]]:
    """Copying, not arithmetic, and in other words than the sums. The rows after the first 400 are held out."""
    pairs = random.Random(0).sample([(a, b) for a in range(10, 100) for b in range(10, 100) if a != b], count)
    return [{"prompt": f"Which is larger, {a} or {b}?", "answer": max(a, b)} for a, b in pairs]


def exported_rewards(scratch: Path) -> dict[str, float]:
    """Of each export on the held-out rows, greedily, in the built-in engine."""
    import transformers

    from tools.finished_runs import FinishedRun
    from yeto.engine.batch import Batch, Request
    from yeto.modeling.devices import Device
    from yeto.modeling.quantized.served_model import ServedModel

    finished = FinishedRun(scratch / "store")
    device = Device.of("cpu")
    rows = second_task()[400:]
    rewards = {}
    for name, format, *options in (("w4a8", "w4a8"), ("bf16", "bf16"), ("masters", "bf16", "--masters")):
        folder = finished.export(format, scratch / name, *options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        chats = tokenizer.apply_chat_template(
            [[{"role": "user", "content": row["prompt"]}] for row in rows], add_generation_prompt=True
        )
        batch = Batch(ServedModel(folder, device, packed=True).model, device.place, len(rows))
        batch.waiting += (
            requests := [Request(each, 1, 10, 0, 0, {tokenizer.eos_token_id}) for each in chats["input_ids"]]
        )
        while batch.waiting or batch.running:
            batch.advance()
        texts = (tokenizer.decode(each.choices[0].tokens, skip_special_tokens=True) for each in requests)
        rewards[f"held_out_in_{name}"] = statistics.fmean(
            exact_number("", text, row["answer"]) for text, row in zip(texts, rows, strict=True)
        )
    return rewards


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="+", default=list(ARMS), choices=list(ARMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    for arm in options.arms:
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as scratch:
                larger = Path(scratch, "larger.json")
                larger.write_text(json.dumps(second_task()[:400]))
                settings = {key: larger if value is SECOND_TASK else value for key, value in ARMS[arm].items()}
                settings |= {"seed": seed, **dict(each.split("=", 1) for each in options.set)}
                outcome = launch(ROOT / "inventories/local.yaml", settings, "--store", f"file://{scratch}/store")
                exported = exported_rewards(Path(scratch)) if arm == "larger" and seed == options.seeds[0] else {}
            rewards = outcome.column("reward/mean")
            kl = outcome.column("rollout_corr/kl")
            figures = {
                "first_reward": rewards[0],
                "last_three": statistics.fmean(rewards[-3:]),
                "first_kl": kl[0],
                "median_kl": statistics.median(kl),
                "largest_kl": max(kl),
                "seconds": outcome.seconds,
                "seconds_to_0.85": next(
                    (outcome.reached[step] for step, each in enumerate(rewards, 1) if each >= 0.85), None
                ),
                "median_step_s": statistics.median(outcome.column("timing_s/step")),
                "peak_gib": outcome.peak_gib,
                "median_release_bytes": statistics.median(outcome.column("release/bytes")),
            }
            report(arm, seed=seed, **figures, **exported)


if __name__ == "__main__":
    main()
