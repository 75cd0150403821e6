"""The built-in engine and our client, against what a real vLLM server was seen to do."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp.test_utils import TestServer as Listener

from tests.support.models import rewrite
from yeto.engine.server import Server
from yeto.exchange.releases.mirror import LocalRelease
from yeto.serving.client import EngineClient, EngineError, RequestRefused, WrongReply, read_completions, read_scores
from yeto.serving.weight_updates import load_folder

SAMPLING = {"n": 2, "max_tokens": 4, "temperature": 1.0, "seed": 7, "stop_tokens": []}


def with_engine(folder, scenario):
    async def main():
        server = Server(folder, "policy", 512, 64)
        running = asyncio.create_task(server.runner.run_forever())
        async with Listener(server.application()) as listener, aiohttp.ClientSession() as session:
            await scenario(EngineClient(session, listener.port), session, f"http://127.0.0.1:{listener.port}")
        running.cancel()

    asyncio.run(main())


def test_captured_requests_get_vllms_replies(shared, smol):
    names = [
        "completion_n2",
        "completion_batch",
        "completion_eos",
        "completion_prompt_logprobs",
        "completion_unknown_field",
        "tokenize",
    ]
    names += [
        "error_too_long",
        "error_model",
        "error_token_id",
        "error_empty_prompt",
        "error_greedy_n",
        "error_temperature",
        "error_type",
    ]
    names += ["error_reload_path", "error_rpc_method", "pause_wait", "is_paused", "resume", "reset_prefix_cache"]

    async def scenario(_, session, url):
        for name in names:
            capture = json.loads((shared / f"samples/vllm-wire/{name}.json").read_text())
            asked, theirs = capture["request"], capture["response"]["body"]
            async with session.request(asked["method"], url + asked["path"], json=asked["body"]) as response:
                ours = await response.json()
            assert response.status == capture["response"]["status"], name
            if "error" in theirs:
                assert ours["error"].keys() == theirs["error"].keys()
            elif "choices" not in theirs:
                assert ours == theirs
            for own, other in zip(ours.get("choices", ()), theirs.get("choices", ()), strict=True):
                assert own.keys() <= other.keys()
                assert (own["index"], own["prompt_token_ids"]) == (
                    other["index"],
                    other["prompt_token_ids"],
                )
                if name == "completion_eos":
                    assert [own[key] for key in ("token_ids", "text", "finish_reason")] == [
                        other[key] for key in ("token_ids", "text", "finish_reason")
                    ]
                    assert own["logprobs"]["token_logprobs"] == pytest.approx(
                        other["logprobs"]["token_logprobs"], abs=0.15
                    )

    with_engine(smol, scenario)


def test_the_client_reads_vllms_replies_and_checks_them(shared):
    capture = json.loads((shared / "samples/vllm-wire/completion_n2.json").read_text())
    reply, prompt = capture["response"]["body"], capture["request"]["body"]["prompt"]
    assert [each.tokens for each in read_completions(reply, prompt, 2)] == [[788, 6530, 28, 4170], [34, 27, 35, 314]]
    with pytest.raises(WrongReply, match="not 3 answers"):
        read_completions(reply, prompt, 3)
    reply["choices"][0]["token_ids"] = None
    with pytest.raises(WrongReply, match="lacks token ids"):
        read_completions(reply, prompt, 2)


def test_the_client_reads_vllms_other_replies(shared):
    def reply(name):
        return json.loads((shared / f"samples/vllm-wire/{name}.json").read_text())["response"]["body"]

    chat, aborted = reply("chat_completion"), reply("completion_during_pause_abort")
    [answer] = read_completions(chat, chat["prompt_token_ids"], 1)
    assert (answer.tokens, answer.text, round(answer.logprobs[1], 2)) == ([34, 1232], "2 +", -0.49)
    pieces = read_completions(aborted, aborted["choices"][0]["prompt_token_ids"], 2)
    assert [(each.finish_reason, len(each.tokens)) for each in pieces] == [("abort", 14), ("abort", 13)]
    assert read_scores(reply("completion_prompt_logprobs"), [1, 4093, 198, 1780]) == pytest.approx(
        [-11.54, -2.84, -2.63], abs=0.01
    )


def test_a_reload_changes_the_weights_and_a_bad_one_changes_nothing(tiny, tmp_path):
    base = tiny("llama")
    other = rewrite(base, tmp_path / "other", lambda all: {name: each * 1.5 for name, each in all.items()})
    renamed = rewrite(
        other,
        tmp_path / "renamed",
        lambda all: {name.replace("model.norm", "model.final"): each for name, each in all.items()},
    )

    async def scenario(client, session, url):
        prompt = await client.tokenize([{"role": "user", "content": "1+2"}])
        assert prompt == [0, 4, 13, 5, 15]
        first = await client.complete(prompt, **SAMPLING)
        with pytest.raises(EngineError, match=r"lacks model\.norm\.weight"):
            await load_folder(client, LocalRelease.of_folder(renamed))
        await session.post(f"{url}/resume")
        assert await client.complete(prompt, **SAMPLING) == first
        await load_folder(client, LocalRelease.of_folder(other))
        assert await client.complete(prompt, **SAMPLING) != first
        await load_folder(client, LocalRelease.of_folder(base))
        assert await client.complete(prompt, **SAMPLING) == first
        with pytest.raises(RequestRefused):
            await client.complete([3] * 600, **SAMPLING)

    with_engine(base, scenario)
