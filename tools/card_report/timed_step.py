"""A part: one optimizer step's time, memory and profile, with the card to itself.

Its arguments are `time` or `warm`, the kind of model, and a format for yeto or an arm of transformers. `warm` only
fills the compiler's cache, with a shallow model, while other parts use the card.
"""

import fcntl
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from tools.card_report import transformers_step, yeto_step
from tools.card_report.cases import CPU_WORK, WORK, YETO_STEPS
from tools.card_report.models import small_config, timed_config
from tools.card_report.parts import answer, node_of, own_arguments
from yeto.modeling.devices import Device

TIMED_STEPS = 3
PROFILED_KERNELS = 30


def seconds_of(step: Callable[[], None], device: Device) -> float:
    started = time.perf_counter()
    step()
    getattr(torch, device.place.type).synchronize()
    return time.perf_counter() - started


def profile_of(step: Callable[[], None], device: Device) -> dict[str, Any]:
    """Where the card's time goes. torch's profiler sees no Ascend kernels, so there it is the host's time."""
    sees_kernels = device.place.type == "cuda"
    activity = torch.profiler.ProfilerActivity.CUDA if sees_kernels else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        seconds_of(step, device)
    field = "self_device_time_total" if sees_kernels else "self_cpu_time_total"
    events = [event for event in profile.key_averages() if getattr(event, field)]
    events.sort(key=lambda event: -getattr(event, field))
    busy_us = sum(getattr(event, field) for event in events)
    return {
        "busy_s": round(busy_us / 1e6, 3),
        "launches": sum(event.count for event in events),
        "longest": [
            {"share": round(getattr(event, field) / busy_us, 4), "calls": event.count, "name": event.key[:160]}
            for event in events[:PROFILED_KERNELS]
        ],
    }


def main() -> None:
    scratch, folder, (purpose, kind, arm) = own_arguments()
    family = node_of(scratch)["family"]
    is_warm_up = purpose == "warm"
    is_yeto = (kind, arm) in YETO_STEPS
    config = small_config(kind) if family == "cpu" else timed_config(kind, is_shallow=is_warm_up)
    work = CPU_WORK if family == "cpu" else WORK[kind]
    if is_warm_up:  # transformers' arms are compiled for the very shape of a pass
        work = work._replace(prompts=1, answers=2, answer_tokens=512) if is_yeto else work._replace(prompts=1)
    plan = yeto_step.plan_of(scratch, folder, config, arm, work) if is_yeto else {}

    if not is_warm_up:  # the system gives the lock back when this process has ended, and so freed the card
        fcntl.flock(os.open(scratch / "card.lock", os.O_CREAT), fcntl.LOCK_EX)
    device = Device.of(family)
    if is_yeto:
        step, figures = yeto_step.prepare(family, folder, config, arm, work, plan)
    else:
        step, figures = transformers_step.prepare(device, config, arm, work)
    first_s = seconds_of(step, device)
    if is_warm_up:
        return answer(ok=True, first_step_s=round(first_s, 1))

    device.peak_memory()
    times = [seconds_of(step, device) for _ in range(TIMED_STEPS)]
    figures |= {
        "first_step_s": round(first_s, 1),
        "step_s": round(statistics.median(times), 4),
        "slowest_over_quickest": round(max(times) / min(times), 2),
        "peak_gib": round(device.peak_memory() / 2**30, 2),
    }
    if is_yeto:
        peak_flops = device.measure_flops() if device.is_host else plan["step"]["tflops"] * 1e12
        runtime_gib = plan["modes"][plan["offload"]]["device"].get("runtime", 0)
        figures["mfu"] = round(figures["flops"] / figures["step_s"] / peak_flops, 3)
        figures["plan"] = {key: plan[key] for key in (*yeto_step.CHOICES, "step_s")}
        figures["plan"]["peak_gib"] = plan["host_gib"] if device.is_host else round(plan["device_gib"] - runtime_gib, 2)
    answer(ok=True, **figures)  # in case the profiler fails
    answer(ok=True, **figures, profile=profile_of(step, device))


if __name__ == "__main__":
    main()
