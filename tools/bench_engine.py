"""Tokens a second for 8 answers to each of 8 GSM8K prompts: `generate`, an engine's bare client, and yeto's rollout."""

import argparse
import asyncio
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import aiohttp
import transformers

from tests.support.cli import write_local_inventory
from tests.support.fleets import a_bench, a_copy
from tests.support.runs import a_job
from tools.runs import MODEL, report
from yeto.config.inventory import load_inventory
from yeto.exchange.nodes.facts import NodeFacts
from yeto.modeling.devices import Device
from yeto.plan.samplers.engines import sampler_plan
from yeto.quant.files.checkpoint import read_config
from yeto.quant.hubs.download import fetch
from yeto.quant.writer import usable_cores

SLOW_REWARD = "import time\n\ndef score(**_):\n    time.sleep(0.2)\n    return 1\n"


def chat(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def generate(questions: list[str], tokens: int) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=Device.of("cpu").compute_dtype)
    rates = []
    for length in (2, tokens):  # the first warms it up
        inputs = tokenizer.apply_chat_template(
            list(map(chat, questions)), add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        started = time.monotonic()
        output = model.generate(**inputs, do_sample=True, top_k=0, num_return_sequences=8, max_new_tokens=length)
        ends = output[:, inputs["input_ids"].shape[1] :] == tokenizer.eos_token_id
        rates.append(int((ends.cumsum(1) - ends.long() == 0).sum()) / (time.monotonic() - started))
    return rates[-1]


async def rate(work: Callable[[int], Awaitable[int]], prompts: int) -> float:
    started = time.monotonic()
    return sum(await asyncio.gather(*map(work, range(prompts)))) / (time.monotonic() - started)


async def engine(options: argparse.Namespace, questions: list[str], scratch: Path) -> None:
    settings = {"executable": str(options.vllm), "args": "--enforce-eager --max-num-seqs 64"}
    [island] = load_inventory(
        write_local_inventory(scratch, samplers=[{"engine": settings} if options.vllm else {}])
    ).samplers
    folder = fetch(MODEL)
    job = {"rollout": {"max_new_tokens": options.tokens}, "release": {"probe_tolerance": 99}}
    plan = sampler_plan(
        island, island.members[0], {"s0": NodeFacts(cores=usable_cores())}, "bf16", a_job(**job), read_config(folder)
    )
    (scratch / "slow.py").write_text(SLOW_REWARD)
    async with a_bench(plan.engines[0], context=plan.context, **job) as bench, aiohttp.ClientSession() as session:
        await bench.swap(a_copy(folder, 0, [1, 2], [0]))
        client = bench.replica_pool.replicas[0].client
        rewards = bench.rollout_context.rewards
        prompts = [await client.tokenize(chat(question)) for question in questions]

        async def bare(number: int) -> int:
            body = {
                "model": "policy",
                "prompt": prompts[number],
                "n": 8,
                "max_tokens": options.tokens,
                "seed": 8 * number,
            }
            async with session.post(
                f"{client._url}/v1/completions", json=body | {"logprobs": 0, "return_token_ids": True}
            ) as reply:
                return sum(len(choice["token_ids"]) for choice in (await reply.json())["choices"])

        score = rewards.score
        asked = [0.0]
        waits = []

        async def timed_score(*arguments: object) -> dict[str, float]:
            asked[0] = time.monotonic()
            return await score(*arguments)

        rewards.score = timed_score

        def through_yeto(reward: str) -> Callable[[int], Awaitable[int]]:
            async def roll_out(number: int) -> int:
                rewards._places = {"exact_number": reward}
                return sum(len(answer.tokens) for answer in (await bench.group(questions[number], number, 8)).answers)

            return roll_out

        arms = {
            "bare": bare,
            "yeto": through_yeto("exact_number"),
            "slow_reward": through_yeto(f"{scratch}/slow.py:score"),
        }
        await rate(arms["slow_reward"], len(questions))
        rates: dict[str, list[float]] = {name: [] for name in arms}
        # In a changing order, as a shared machine's speed may swing with a period of its own.
        for order in itertools.islice(itertools.cycle(itertools.permutations(arms)), options.rounds):
            for name in order:
                started = time.monotonic()
                rates[name].append(await rate(arms[name], len(questions)))
                if name == "slow_reward":  # the engine is idle from the last answer until its reward is in
                    waits.append((time.monotonic() - asked[0]) / (time.monotonic() - started))
    report(
        "vllm" if options.vllm else "built-in",
        **{name: statistics.median(each) for name, each in rates.items()},
        share_waiting_for_rewards=statistics.median(waits),
        rounds={name: list(map(round, each)) for name, each in rates.items()},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument(
        "--vllm", type=Path, help="Measure this executable, in place of the built-in engine and `generate`."
    )
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    questions = [json.loads(line)["question"] for line in options.data.read_text().splitlines()[:8]]
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(engine(options, questions, Path(scratch)))
    if not options.vllm:
        report("generate", tokens_per_s=generate(questions, options.tokens))


if __name__ == "__main__":
    main()
