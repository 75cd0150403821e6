"""What is hidden, and that users' own text is not."""

import json
from urllib.parse import quote

import pytest

from tests.support.runs import a_job
from yeto.api.values import json_text
from yeto.cli.output import printable
from yeto.config.secret_options import option_variables, with_secret_options, without_secret_options
from yeto.config.secrets import OWN_VARIABLES, masked, masked_arguments, remember, secrets_in_arguments, without_secrets
from yeto.errors import BadInput
from yeto.store.credentials import Credentials
from yeto.tasks.workers.pool import WorkerPool


@pytest.mark.parametrize("text", ["GET http://localhost:8000/users/@me", "at http://host:80\nmail me@example.org"])
def test_a_prompt_that_only_looks_like_a_login_stays_whole(text):
    assert printable(text) == json.loads(json_text(text)) == without_secrets(text) == text


@pytest.mark.parametrize(
    "arguments",
    [
        ["-e", "API_KEY2=hush"],
        ["--env", "lower_case=hush"],
        ["--env=https_proxy=http://user:hush@proxy"],
        ["--api-key", "hush"],
        ["--hf-token=hush"],
    ],
)
def test_a_secret_argument_is_masked_and_its_neighbours_are_not(arguments):
    shown = masked_arguments(["--shm-size=8g", *arguments, "--privileged"])
    assert "hush" not in " ".join(shown) and (shown[0], shown[-1]) == ("--shm-size=8g", "--privileged")


def test_a_secret_is_masked_as_a_url_or_json_spells_it():
    secret = 'made/up+"key"77'
    remember({secret: "KEY"})
    assert masked({"a": [secret, quote(secret, safe=""), json.dumps(secret)]}) == {"a": ["<KEY>", "<KEY>", '"<KEY>"']}


def test_a_stores_keys_are_masked_whatever_their_source():
    Credentials("idFromACommand1", "secretFromACommand2")
    assert masked("idFromACommand1:secretFromACommand2") == "<STORE_KEY>:<STORE_KEY>"


def test_an_engines_key_is_found_among_its_flags():
    arguments = ["--api-key", "one", "--hf-token=two", "--max-num-batched-tokens", "8192"]
    assert secrets_in_arguments(arguments) == {"one": "api-key", "two": "hf-token"}


def test_a_stored_job_lacks_its_secret_options_until_they_are_given_again():
    job = a_job(environment_options={"judge": {"apiKey": "abc"}, "stop_token": "</answer>", "secret": 41})
    stored = without_secret_options(job)
    assert stored.environment_options == {"judge": {"apiKey": "***"}, "stop_token": "</answer>", "secret": 41}
    assert with_secret_options(stored, option_variables(job)) == job
    with pytest.raises(BadInput, match=r"--set environment_options\.judge\.apiKey="):
        with_secret_options(stored, {})


async def test_a_tool_gets_a_hubs_token_only_from_the_nodes_env_and_cannot_tell_it(monkeypatch):
    for name in ("AWS_SECRET_ACCESS_KEY", "HF_TOKEN", "MODELSCOPE_API_TOKEN"):
        monkeypatch.setenv(name, f"a made-up {name}")
    monkeypatch.setenv(OWN_VARIABLES, "HF_TOKEN")
    pool = WorkerPool(60, "limit")
    names = ("AWS_SECRET_ACCESS_KEY", "HF_TOKEN", "MODELSCOPE_API_TOKEN")
    told = [await pool.call("call", "os:getenv", {"key": name}) for name in names]
    await pool.close()
    assert told == [None, "<HF_TOKEN>", None]
