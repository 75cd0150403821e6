"""`yeto nodes check --deep` starts this under torchrun: one real all-reduce, checked and timed."""

import json
import sys
import time
from typing import cast

import torch
import torch.distributed as dist

from yeto.errors import YetoError
from yeto.hardware.catalog import Family
from yeto.modeling.devices import join_island
from yeto.processes import die_with_parent, run_worker

_ROUNDS = 4


def main() -> None:
    die_with_parent()
    device = join_island(cast(Family, sys.argv[1]))
    ranks = dist.get_world_size()
    elements = 1 << (22 if device.place.type == "cpu" else 26)
    seconds = []
    for _ in range(_ROUNDS):
        values = torch.full((elements,), dist.get_rank() + 1.0, device=device.place)
        values[0].item()  # reading a value waits for the device
        started = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()
        seconds.append(time.perf_counter() - started)
        if not bool((values == ranks * (ranks + 1) / 2).all()):
            raise YetoError(f"the all-reduce gave a wrong sum on rank {dist.get_rank()}")
    # Bus bandwidth, as nccl-tests defines it.
    rate = elements * 4 / min(seconds) * 2 * (ranks - 1) / ranks / 1e9
    if dist.get_rank() == 0:
        print("\n" + json.dumps({"all_reduce_gb_per_s": rate, "ranks": ranks}), flush=True)
    dist.all_reduce(values[:1])  # no rank leaves while another still needs it


if __name__ == "__main__":
    run_worker(main)
