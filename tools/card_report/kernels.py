"""A part: the trial of each vendor's call. The fused kernels' trials are in the parts that train."""

import importlib.metadata

from tools.card_report.parts import answer, node_of, own_arguments
from yeto.modeling.devices import Device
from yeto.modeling.kernels.selection import USUAL_SIZES, kernels_for

PACKAGES = ("torch", "triton", "transformers", "flash", "fla-", "liger", "megatron")

if __name__ == "__main__":
    device = Device.of(node_of(own_arguments()[0])["family"])
    verdicts = kernels_for(device, USUAL_SIZES, has_experts=True, fused="auto").report
    versions = {each.name: each.version for each in importlib.metadata.distributions()}
    answer(
        ok=not any("off by" in verdict for verdict in verdicts.values()),
        verdicts=verdicts,
        packages={name: version for name, version in versions.items() if name.lower().startswith(PACKAGES)},
    )
