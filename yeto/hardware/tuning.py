"""The variables that vendors' recipes set for speed, each given only to the processes for which it is safe."""

import re

from yeto.hardware.catalog import Family

_EXPANDABLE = "expandable_segments:True"
_VIRTUAL_GPU = re.compile(r"\bGRID\b|-\d+[ABCQ]$")
_HAS_VECTOR_COLLECTIVES = re.compile(r"910[BC]")


def trainer_tuning(family: Family, card: str, *, has_whole_node: bool) -> dict[str, str]:
    """Engines get no allocator setting: vLLM's sleep mode refuses expandable segments."""
    if family == "npu":
        variables = {"PYTORCH_NPU_ALLOC_CONF": _EXPANDABLE, "MULTI_STREAM_MEMORY_REUSE": "1"}
        if has_whole_node:  # torch_npu divides all of the machine's cores among the cards that it sees
            variables["CPU_AFFINITY_CONF"] = "1"
        return variables
    if family == "cuda" and not _VIRTUAL_GPU.search(card):  # a virtual GPU may lack the driver's calls for it
        return {"PYTORCH_CUDA_ALLOC_CONF": _EXPANDABLE}
    return {}


def engine_tuning(family: Family, card: str, *, is_one_group: bool) -> dict[str, str]:
    """HCCL supports collectives on the vector cores only for inference, within a node, and in one group at a time."""
    if family == "npu" and is_one_group and _HAS_VECTOR_COLLECTIVES.match(card):
        return {"HCCL_OP_EXPANSION_MODE": "AIV"}
    return {}


def not_yet_set(tuning: dict[str, str], set_names: set[str]) -> dict[str, str]:
    """A site's own choice stands, whether its image, its `setup` or its `env` made it."""
    if "PYTORCH_ALLOC_CONF" in set_names:  # a family's own variable would override this one
        set_names = set_names | {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF"}
    return {name: value for name, value in tuning.items() if name not in set_names}
