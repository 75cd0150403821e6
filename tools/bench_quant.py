"""`yeto quant requant` beside `cp -r`, and its kernel beside compressed-tensors. It needs 20 GB of disk."""

import argparse
import functools
import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tools.runs import YETO, report, timed
from yeto.quant.api import quantize_rows
from yeto.quant.files.tensor_file import BF16, build_header, byte_size
from yeto.quant.writer import usable_cores

NOISE = np.random.default_rng(0).normal(0, 0.02, 1 << 24).astype(BF16)


def write_model(folder: Path, layers: int, experts: int, hidden: int, width: int, *, fused: bool = False) -> int:
    """A Qwen3-MoE of Gaussian weights, a layer to a file. Returns its size."""
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps({"model_type": "qwen3_moe", "num_experts": experts, "hidden_size": hidden})
    )
    for layer in range(layers):
        shapes = {f"self_attn.{part}_proj.weight": (hidden, hidden) for part in "qkvo"}
        shapes |= {"mlp.gate.weight": (experts, hidden), "post_attention_layernorm.weight": (hidden,)}
        parts = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        if fused:
            shapes |= {
                "mlp.experts.gate_up_proj": (experts, 2 * width, hidden),
                "mlp.experts.down_proj": (experts, hidden, width),
            }
        else:
            shapes |= {
                f"mlp.experts.{each}.{part}_proj.weight": shape
                for each in range(experts)
                for part, shape in parts.items()
            }
        with (folder / f"layer-{layer:03d}.safetensors").open("wb") as file:
            file.write(
                build_header((f"model.layers.{layer}.{name}", "BF16", shape) for name, shape in shapes.items())[0]
            )
            size = sum(byte_size("BF16", shape) for shape in shapes.values())
            file.writelines(NOISE.view(np.uint8)[: size - start].data for start in range(0, size, NOISE.nbytes))
    os.sync()
    return sum(file.stat().st_size for file in folder.iterdir())


def evict(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def race(name: str, scratch: Path, rounds: int, caches: list[str], *shape: int, fused: bool = False) -> None:
    source = scratch / "source"
    target = scratch / "target"
    size = write_model(source, *shape, fused=fused)
    commands = {"cp": ["cp", "-r", source, target], "requant": [*YETO, "quant", "requant", source, target]}
    for cache in caches:
        results: dict[str, list[tuple[float, float]]] = {"cp": [], "requant": []}
        for _ in range(rounds):
            for tool, command in commands.items():
                if cache == "cold":
                    evict(source)
                results[tool].append(timed(["sh", "-c", '"$@" && sync', "sh", *command]))
                shutil.rmtree(target)
                os.sync()
        seconds = {f"{tool}_s": statistics.median(each for each, _ in found) for tool, found in results.items()}
        report(
            name, gb=size / 1e9, source_cache=cache, **seconds, requant_mb=max(each for _, each in results["requant"])
        )
    shutil.rmtree(source)


def kernels() -> None:
    import torch
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    from yeto.modeling.arrays import to_torch

    # Experts of GLM-5.3-Flash's size, and more of them than any cache holds.
    experts = [np.roll(NOISE, shift)[: 1 << 23].reshape(2048, 4096).copy() for shift in range(16)]
    arguments = QuantizationArgs(num_bits=4, type="int", symmetric=True, strategy="channel")

    buffers = [np.ones(each.shape, np.int8) for each in experts]  # the converter, too, reuses its buffers

    def kernel(pool: ThreadPoolExecutor, divide: str) -> None:
        list(pool.map(lambda weight, codes: quantize_rows(weight, 4, divide, codes), experts, buffers))

    def theirs() -> None:
        for weight in map(to_torch, experts):
            scale, zero = calculate_qparams(weight.amin(1, keepdim=True), weight.amax(1, keepdim=True), arguments)
            quantize(weight, scale, zero, arguments, dtype=torch.int8)

    def rate(work: Callable[[], object]) -> float:
        seconds = []
        for _ in range(5):
            started = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - started)
        return sum(each.nbytes for each in experts) / statistics.median(seconds) / 1e9

    for threads in sorted({1, usable_cores()}):
        torch.set_num_threads(threads)
        with ThreadPoolExecutor(threads) as pool:
            ours = {divide: rate(functools.partial(kernel, pool, divide)) for divide in ("fp32", "bf16")}
        other = rate(theirs)
        report(
            "kernel",
            threads=threads,
            fp32_gb_s=ours["fp32"],
            bf16_gb_s=ours["bf16"],
            compressed_tensors_gb_s=other,
            ratio=ours["fp32"] / other,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kernel-only", action="store_true")
    options = parser.parse_args()
    kernels()
    if not options.kernel_only:
        with tempfile.TemporaryDirectory() as scratch:
            race("1 times", Path(scratch), options.rounds, ["warm"], 1, 64, 2048, 768)
            race("10 times", Path(scratch), options.rounds, ["warm", "cold"], 10, 64, 2048, 768)
            race("36,540 tensors", Path(scratch), options.rounds, ["warm"], 42, 288, 256, 128)
            race("one tensor of 1.6 GB", Path(scratch), 1, ["warm"], 1, 256, 2048, 768, fused=True)


if __name__ == "__main__":
    main()
