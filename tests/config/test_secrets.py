"""What is hidden, and that users' own text is not."""

import json

import pytest

from yeto.api.calling import json_text
from yeto.cli.output import printable
from yeto.config.secrets import masked_arguments, without_secrets


@pytest.mark.parametrize("text", ["GET http://localhost:8000/users/@me", "at http://host:80\nmail me@example.org"])
def test_a_prompt_that_only_looks_like_a_login_stays_whole(text):
    assert printable(text) == json.loads(json_text(text)) == without_secrets(text, {}) == text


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
