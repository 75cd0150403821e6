"""Mixed into vLLM's workers by `--worker-extension-cls`."""

from typing import Any


class Reloader:
    def yeto_reload(self: Any, weights_path: str) -> None:
        """Ascend's worker reloads without the current config, which its quantized experts ask for."""
        from vllm.config import set_current_vllm_config

        with set_current_vllm_config(self.vllm_config):
            self.reload_weights(weights_path=weights_path)
