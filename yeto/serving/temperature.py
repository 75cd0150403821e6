"""Finds out by trying whether an engine's log-probs follow the temperature. The probe's scores never do."""

from yeto.errors import YetoError
from yeto.serving.client import EngineClient

_TEMPERATURES = (0.05, 20.0)
"""The cold one moves a token that the model is unsure of, and the hot one any other."""
_SAME = 0.2


class IgnoresTemperature(YetoError):
    """The engine's log-probs are untempered, so every importance ratio would be biased."""


async def require_tempered_logprobs(client: EngineClient, prompt: list[int]) -> None:
    for temperature in _TEMPERATURES:
        [drawn] = await client.complete(prompt, n=1, max_tokens=1, temperature=temperature, seed=0, stop_tokens=[])
        untempered = (await client.score(prompt + drawn.tokens))[-1]
        if abs(drawn.logprobs[0] - untempered) > _SAME:
            return
    raise IgnoresTemperature(
        "The engine's log-probs ignore the temperature, so the gradient would be biased. Set rollout.temperature "
        "to 1, or use an engine that honours `--logprobs-mode`."
    )
