"""From one grant to one group."""

import asyncio
import functools

from yeto.config.job import Job
from yeto.exchange.entries import Grant
from yeto.exchange.prompts import StoredRows
from yeto.exchange.samples import Answer, Group
from yeto.quant.checkpoint import stop_tokens
from yeto.sampler.client import RequestRefused
from yeto.sampler.replica import Replica
from yeto.tasks.rewards import RewardFailed, RewardPool

_stop_tokens = functools.lru_cache(2)(stop_tokens)


async def roll_out(grant: Grant, job: Job, rows: StoredRows, replicas: list[Replica], rewards: RewardPool) -> Group:
    """A prompt that can't give a whole group gives one with the reason, so that its budget returns."""

    def dropped(reason: str) -> Group:
        return Group(prompt=grant.prompt, dropped=f"row {grant.row + 1}: {reason}")

    settings, row = job.rollout, await asyncio.to_thread(rows.__getitem__, grant.row)
    async with min(replicas, key=lambda replica: replica.load).serving(grant.oldest_release) as (engine, release):
        try:
            prompt = await engine.tokenize(row.messages)
            if len(prompt) > settings.max_prompt_tokens:
                return dropped(
                    f"its {len(prompt)} tokens exceed rollout.max_prompt_tokens, {settings.max_prompt_tokens}"
                )
            completions = await engine.complete(
                prompt,
                n=settings.answers_per_prompt,
                max_tokens=settings.max_new_tokens,
                temperature=settings.temperature,
                seed=(job.seed << 32) + grant.prompt * settings.answers_per_prompt,
                stop_tokens=_stop_tokens(release.folder),
            )
        except RequestRefused as refusal:
            return dropped(f"the engine refused it: {refusal}")
    if broken := next(
        (each for each in completions if each.finish_reason not in ("stop", "length") or not each.tokens), None
    ):
        return dropped(f"the engine ended an answer with {broken.finish_reason!r}")
    try:
        scores = await asyncio.gather(*(rewards.score(row, each.text) for each in completions))
    except RewardFailed as failure:
        return dropped(f"the reward failed: {failure}")
    answers = [
        Answer(
            tokens=each.tokens,
            logprobs=each.logprobs,
            mask=[1] * len(each.tokens),
            releases=[(release.manifest.step, len(each.tokens))],
            reward=score,
            text=each.text,
            truncated=each.finish_reason == "length",
        )
        for each, score in zip(completions, scores, strict=True)
    ]
    return Group(prompt=grant.prompt, prompt_tokens=prompt, answers=answers, release_digest=release.digest)
