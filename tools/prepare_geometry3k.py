"""Rewrites folders of Geometry3K (https://github.com/lupantech/InterGPS, MIT licence) in verl's schema."""

import argparse
import json
from pathlib import Path

REQUEST = "Think inside <think></think> first, and then give the answer in \\boxed{}."


def _row(folder: Path) -> dict[str, object]:
    problem = json.loads((folder / "data.json").read_text(encoding="utf-8"))
    return {
        "data_source": "hiyouga/geometry3k",
        "prompt": [{"role": "user", "content": f"<image>{problem['problem_text']} {REQUEST}"}],
        "images": [str((folder / "img_diagram.png").resolve())],
        "reward_model": {"style": "rule", "ground_truth": problem["choices"]["ABCD".index(problem["answer"])]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="The folder that has a folder for each problem.")
    parser.add_argument("destination", type=Path)
    options = parser.parse_args()
    rows = [_row(file.parent) for file in sorted(options.source.glob("*/data.json"))]
    options.destination.write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"Wrote {len(rows):,} rows to {options.destination}.")


if __name__ == "__main__":
    main()
