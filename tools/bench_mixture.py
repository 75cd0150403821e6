"""The loop on a real mixture of experts in W4A8: its KL, and how often sampler and trainer pick different experts."""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch

from tools.finished_runs import FinishedRun, one_rank
from tools.runs import ROOT, launch, report
from yeto.engine.batch import Batch, Request
from yeto.modeling.experts import routers
from yeto.modeling.serving import ServedModel
from yeto.quant.source import Source
from yeto.trainer.backends.fsdp2.model import ShardedModel
from yeto.trainer.packing import MicroBatch, lone_sequence
from yeto.trainer.ranks import Ranks

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def _watch(model: Any) -> list[torch.Tensor]:
    """Each call of a layer's experts adds the sorted choices of its tokens."""
    chosen: list[torch.Tensor] = []
    for module in (each for each in model.modules() if hasattr(each, "gate_up_proj")):
        module.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1].sort().values))
    return chosen


@torch.no_grad()
def routing(scratch: Path, tokens: int = 17) -> None:
    """The engine decodes token by token from the last release. The trainer's network then scores its answers whole."""
    finished = FinishedRun(scratch / "runs")
    device = one_rank()
    job = finished.job
    groups = finished.last_groups()
    source = Source.open(finished.export("bf16", scratch / "bf16"))
    served = ServedModel(finished.export("w4a8", scratch / "w4a8"), device, packed=True).model
    sampled = _watch(served)
    layers = len(routers(served))
    answers = []
    for group in groups:
        batch = Batch(served, device.place, 1)
        request = Request(group.prompt_tokens, 1, tokens, 1.0, 0, set())
        batch.waiting.append(request)
        sampled.clear()
        while batch.waiting or batch.running:
            batch.advance()
        answers.append(
            (
                group.prompt_tokens + request.choices[0].tokens,
                torch.stack(sampled[layers:]).view(tokens - 1, layers, -1),
            )
        )
    network = ShardedModel(source, job, Ranks(device, job.trainer), frozen=True)
    scored = _watch(network.model)
    for name, grid in {"on the grid": network.grid_of(source.quantized_layout("w4a8")), "off the grid": {}}.items():
        network.refresh(grid)
        missed = []
        for sequence, theirs in answers:
            scored.clear()
            network.scores(MicroBatch([lone_sequence(sequence)], device.place), 1.0)
            ours = torch.stack(scored, dim=1)[1 - tokens :]
            missed.append((ours[..., None] != theirs[..., None, :]).all(-1))
        report(
            name,
            routings_that_differ=torch.cat(missed).any(-1).float().mean().item(),
            experts_that_differ=torch.cat(missed).float().mean().item(),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        text = (ROOT / "inventories/local.yaml").read_text().replace("host_memory_gib: 8", "host_memory_gib: 16")
        inventory = Path(scratch, "local.yaml")
        inventory.write_text(text.replace("job.yaml", str(ROOT / "inventories/job.yaml")))
        settings = {
            "model": GRANITE,
            "steps": options.steps,
            "trainer.train_layers": options.layers,
            "optimizer.lr": 1e-5,
        }
        outcome = launch(
            inventory,
            settings | {"rollout.prompts_per_step": 4, "rollout.max_new_tokens": 8, "algorithm.entropy_bonus": 0.001},
        )
        columns = {
            name: outcome.column(name)
            for name in (
                "reward/mean",
                "rollout_corr/kl",
                "rollout_corr/k3_kl",
                "release/changed_codes",
                "release/bytes",
            )
        }
        report(
            "loop",
            layers=options.layers,
            peak_gib=outcome.peak_gib,
            step_s=statistics.median(outcome.column("timing_s/step")),
            **columns,
        )
        routing(Path(scratch))


if __name__ == "__main__":
    main()
