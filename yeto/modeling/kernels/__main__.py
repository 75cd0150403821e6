"""`python -m yeto.modeling.kernels FAMILY` tries every fast call on one card, for `yeto nodes certify`."""

import json
import sys
from typing import cast

from yeto.families.attention import AttentionSizes
from yeto.hardware.catalog import Family
from yeto.modeling.devices import Device
from yeto.modeling.kernels.choosing import kernels_for

if __name__ == "__main__":
    usual_sizes = AttentionSizes(
        key_size=128, value_size=128, heads=64, latent_size=512, linear_size=128, decays_by_channel=True
    )
    kernels = kernels_for(Device.of(cast(Family, sys.argv[1])), usual_sizes, has_experts=True, fused="auto")
    print("\n" + json.dumps({"kernels": kernels.report}))
