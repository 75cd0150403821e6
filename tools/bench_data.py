"""`launch --dry-run` on 100,000 and on a million rows of GSM8K's size."""

import json
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet

from tools.runs import ROOT, YETO, report, timed

QUESTION = (
    "A farmer has {} sheep, and sells a third of them on Monday. " * 3 + "How many are left at the end of the week?"
)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        launch = [*YETO, "rl", "launch", "--dry-run", "--json", "--node-inventory", ROOT / "inventories/local.yaml"]
        timed(launch)  # it counts the model once, and keeps the count
        for count in (100_000, 1_000_000):
            rows = [{"question": QUESTION.format(at, at + 1, at + 2), "answer": str(at)} for at in range(count)]
            Path(scratch, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            Path(scratch, "rows.csv").write_text(
                "question,answer\n" + "".join(f'"{row["question"]}",{row["answer"]}\n' for row in rows)
            )
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), Path(scratch, "rows.parquet"))
            for kind in ("jsonl", "csv", "parquet"):
                seconds, peak = timed([*launch, "--set", f"data={scratch}/rows.{kind}"])
                report(kind, rows=count, seconds=seconds, peak_mb=peak)


if __name__ == "__main__":
    main()
