"""`python -m yeto.modeling.kernels FAMILY` tries every fast call on one card, for `yeto nodes certify`."""

import json
import sys
from typing import cast

from yeto.hardware.catalog import Family
from yeto.modeling.devices import Device
from yeto.modeling.kernels.selection import USUAL_SIZES, kernels_for

if __name__ == "__main__":
    kernels = kernels_for(Device.of(cast(Family, sys.argv[1])), USUAL_SIZES, has_experts=True, fused="auto")
    print("\n" + json.dumps({"kernels": kernels.report}))
