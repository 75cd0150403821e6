"""Rewrites a file of GSM8K (https://github.com/openai/grade-school-math, MIT licence) in verl's schema."""

import argparse
import json
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="grade_school_math/data/train.jsonl or test.jsonl")
    parser.add_argument("destination", type=Path)
    options = parser.parse_args()
    problems = [json.loads(line) for line in options.source.read_text(encoding="utf-8").splitlines()]
    rows = (
        {
            "data_source": "openai/gsm8k",
            "prompt": [
                {"role": "user", "content": f"{problem['question']} Reason briefly, and end with #### and the number."}
            ],
            "reward_model": {
                "style": "rule",
                "ground_truth": problem["answer"].rpartition("#### ")[2].replace(",", ""),
            },
            "extra_info": {"index": index},
        }
        for index, problem in enumerate(problems)
    )
    options.destination.write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"Wrote {len(problems):,} rows to {options.destination}.")


if __name__ == "__main__":
    main()
