"""Advice on how to divide cards between the trainer and the samplers, so that neither waits for the other."""

from typing import Any

from yeto.config.job import Job

_MEMORY_GIB_S = 1000
_LEAST_TOKEN_S = 0.02
_MOST_SEQUENCES = 256
"""The assumed rate at which a card reads its memory, an engine's least time for a token, and its largest batch."""
_BALANCED = 1.25


def _tokens_per_s(sampler: dict[str, Any]) -> float:
    """Each token reads all of a card's weights, and the caches of sequences that are half done."""
    room = max(1, sampler["longest_sequences"])
    sequences = min(room, _MOST_SEQUENCES * sampler["data_parallel"])
    read_gib = sampler["weights_gib"] + sampler["cache_gib"] * sequences / room / 2
    return float(sampler["replicas"] * sequences / (_LEAST_TOKEN_S + read_gib / _MEMORY_GIB_S))


def balance(job: Job, step_s: float, trainer_cards: int, samplers: list[dict[str, Any]]) -> dict[str, Any] | None:
    """`samplers` are as the plan reports them. None unless they are all on cards."""
    if not samplers or any(sampler.get("cache_gib") is None for sampler in samplers):
        return None
    rollout = job.rollout
    tokens = rollout.prompts_per_step * rollout.answers_per_prompt * rollout.max_new_tokens
    sampling_s = tokens / sum(map(_tokens_per_s, samplers))
    sampler_cards = sum(sampler["replicas"] * sampler["cards_per_replica"] for sampler in samplers)
    cards = trainer_cards + sampler_cards
    trainer_share = step_s * trainer_cards / (step_s * trainer_cards + sampling_s * sampler_cards)
    best = min(max(1, round(cards * trainer_share)), cards - 1)

    advice = "The trainer and the samplers are about balanced."
    if max(step_s, sampling_s) > _BALANCED * min(step_s, sampling_s):
        waiting = "trainer" if sampling_s > step_s else "samplers"
        advice = (
            f"The {waiting} would wait. Of these {cards} cards, about {best} should train and {cards - best} sample, "
            "if the trainer still fits."
        )
    return {"sampling_s": round(sampling_s, 1), "trainer_cards": best, "sampler_cards": cards - best, "advice": advice}
