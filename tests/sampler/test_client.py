"""The client's reading of replies, in the shapes of vLLM's routes."""

import pytest

from yeto.serving.client import Completion, EngineError, WrongReply, read_completions, read_scores

PROMPT = [1, 2]


def completion_choice(index, tokens, logprobs, finish_reason="length"):
    return {
        "index": index,
        "text": "ab",
        "token_ids": tokens,
        "prompt_token_ids": PROMPT,
        "logprobs": {"token_logprobs": logprobs},
        "finish_reason": finish_reason,
    }


def test_choices_come_in_their_order_and_an_aborted_one_may_be_empty():
    aborted = {"index": 1, "token_ids": [], "logprobs": None, "finish_reason": "abort"}
    reply = {"choices": [aborted, completion_choice(0, [5, 6], [-1, -2])]}
    assert read_completions(reply, PROMPT, 2) == [
        Completion([5, 6], [-1, -2], "ab", "length"),
        Completion([], [], "", "abort"),
    ]


def test_a_chat_reply_has_its_prompt_at_the_top():
    choice = {"index": 0, "message": {"content": None}, "token_ids": [7], "finish_reason": "stop"}
    choice["logprobs"] = {"content": [{"token": "token_id:7", "logprob": -0.5}]}
    reply = {"choices": [choice], "prompt_token_ids": PROMPT}
    assert read_completions(reply, PROMPT, 1) == [Completion([7], [-0.5], "", "stop")]


@pytest.mark.parametrize(
    ("choice", "prompt", "error"),
    [
        (completion_choice(0, None, [-1]), PROMPT, WrongReply),
        (completion_choice(0, [5, 6], [-1]), PROMPT, WrongReply),
        (completion_choice(0, [5], [-1]), [1, 3], WrongReply),
        (completion_choice(0, [5], [-9999]), PROMPT, EngineError),
    ],
)
def test_a_reply_that_is_not_what_was_asked_for_is_refused(choice, prompt, error):
    with pytest.raises(error):
        read_completions({"choices": [choice]}, prompt, 1)


def test_a_prompts_scores_are_those_of_its_own_tokens():
    scored = [None, {"9": {"logprob": -0.1}, "2": {"logprob": -3.0}}]
    assert read_scores({"choices": [{"prompt_logprobs": scored}]}, PROMPT) == [-3.0]
