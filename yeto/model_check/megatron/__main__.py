"""`torchrun -m yeto.model_check.megatron FAMILY SETTINGS [PACKAGES]`.

SETTINGS is JSON with keys of the job's `trainer`. PACKAGES is the folder of a transformers that was shipped.
"""

import json
import sys
from typing import cast

from yeto.hardware.catalog import Family
from yeto.processes import run_worker


def main() -> None:
    sys.path[:0] = sys.argv[3:]
    from yeto.model_check.megatron.comparison import compare_all

    comparisons = compare_all(cast(Family, sys.argv[1]), json.loads(sys.argv[2]))
    if comparisons:
        print("\n" + json.dumps({"megatron": comparisons}), flush=True)


if __name__ == "__main__":
    run_worker(main)
