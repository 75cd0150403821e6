"""What the report runs and times."""

from typing import Any, NamedTuple

STEPS = 10
KILLED_AT_STEP = 5
RUNS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "glm": ("glm", "w4a8", {}),
    "kill": ("moe", "w4a8", {"checkpoint": {"every": 4}}),
    "dense-bf16": ("dense", "bf16", {}),
    "dense-w8a8": ("dense", "w8a8", {"validation": {"hold_out": 8, "every": 5}}),
    "dense-fp8": ("dense", "fp8", {}),
    "moe": ("moe", "w4a8", {}),
    "offload-optimizer": ("moe", "w4a8", {"trainer": {"offload": "optimizer"}}),
    "offload-full": ("moe", "w4a8", {"trainer": {"offload": "full"}, "algorithm": {"kl_weight": 0.01}}),
    "lora": ("moe", "w8a8", {"lora": {}}),
    "megatron": ("moe", "w4a8", {"trainer": {"backend": "megatron"}}),
}
"""The kind of model, the format, and the job's own keys."""


class Work(NamedTuple):
    """One optimizer step."""

    prompts: int
    answers: int
    prompt_tokens: int
    answer_tokens: int


WORK = {"dense": Work(4, 8, 512, 960), "moe": Work(4, 8, 512, 960), "glm": Work(1, 2, 2048, 9984)}
CPU_WORK = Work(2, 2, 8, 80)
"""With a small model. It shows only that the report itself works."""
YETO_STEPS = [("dense", "w8a8"), ("moe", "w8a8"), ("dense", "bf16"), ("glm", "w4a8")]
TRANSFORMERS_STEPS = [(kind, arm) for arm in ("compiled", "liger", "plain") for kind in ("dense", "moe")]
