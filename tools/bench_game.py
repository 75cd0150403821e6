"""The example game: the BF16 export against the base on the held-out rows, played by plain transformers."""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from tools.runs import ROOT, launch, report
from yeto import api
from yeto.config.job_file import load_job
from yeto.quant.hubs.download import locate
from yeto.tasks.data.preprocess import prepare_data
from yeto.user_code import load_object

JOB = ROOT / "examples/dungeon/job.yaml"
ROOMY_TURN = 24
"""Four times the job's limit, so that no move is lost to a long-winded turn."""


def play(model_folder: Path, game: Any, rows: list[dict[str, Any]]) -> dict[str, float]:
    """Greedily, with no code of yeto's."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    playing = [(environment, environment.reset()) for environment in map(game, rows)]
    steps = []
    lengths = []
    while playing:
        inputs = tokenizer.apply_chat_template(
            [chat for _, chat in playing], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        said = model.generate(**inputs, max_new_tokens=ROOMY_TURN, do_sample=False)[:, inputs["input_ids"].shape[1] :]
        going_on = []
        for (environment, chat), text in zip(
            playing, tokenizer.batch_decode(said, skip_special_tokens=True), strict=True
        ):
            turn = {"role": "assistant", "content": text}
            steps.append(environment.step(turn))
            lengths.append(len(tokenizer.encode(text)))
            if not steps[-1].get("done"):
                going_on.append((environment, [*chat, turn, *steps[-1]["messages"]]))
        playing = going_on
    moves = [step for step in steps if step["named_a_door"]]
    return {
        "reward": sum(step["reward"] for step in steps) / len(rows),
        "turns_with_a_move": len(moves) / len(steps),
        "right_moves": statistics.fmean(step["reward"] > 0 for step in moves),
        "tokens_a_turn": statistics.fmean(lengths),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    for seed in parser.parse_args().seeds:
        job = load_job(JOB, [f"seed={seed}"])
        held_out = prepare_data(job, None).held_out
        assert held_out
        rows = [row["extra_info"] for row in held_out.decoded()]
        game = load_object(job.environments[0], {})
        with tempfile.TemporaryDirectory() as scratch:
            inventory = Path(scratch, "nodes.yaml")
            inventory.write_text(JOB.with_name("local.yaml").read_text().replace("job.yaml", str(JOB)))
            outcome = launch(inventory, {"seed": seed})
            run = api.status(node_inventory=inventory)["run"]
            exported = api.export(run, Path(scratch, "trained"), node_inventory=inventory)
            report("run", seed=seed, seconds=outcome.seconds, peak_gib=outcome.peak_gib, gains=exported["gains"])
            report("base", seed=seed, **play(locate(job.model), game, rows))
            report("export", seed=seed, **play(Path(scratch, "trained"), game, rows))


if __name__ == "__main__":
    main()
