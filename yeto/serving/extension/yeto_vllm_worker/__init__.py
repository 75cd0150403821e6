"""Mixed into vLLM's workers by `--worker-extension-cls`.

The rollout worker imports `units`, and has no torch. So the modules that need it are imported only when called.
"""

import json
from typing import Any


class Reloader:
    def yeto_update(self: Any, units: str = "null") -> None:
        """Load these units, a JSON list, from the folder that this node's engine was started on. null is all."""
        from . import reloads

        reloads.load(self, json.loads(units))

    def yeto_load_altered(self: Any) -> None:
        from . import reloads

        self.yeto_cold_digests = reloads.load_altered(self)

    def yeto_load_true(self: Any) -> None:
        from . import reloads

        reloads.load_true(self, self.yeto_cold_digests)
