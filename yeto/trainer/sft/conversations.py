"""A conversation as sequences of tokens, in which the assistant's are marked.

Few templates mark those themselves. So each turn is what the template adds after the prompt for that turn.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from yeto.config.job import Job
from yeto.errors import YetoError
from yeto.exchange.prompts import IMAGE_MARK, Row
from yeto.modeling.images import ImageReader
from yeto.quant.checkpoint import read_config, stop_tokens
from yeto.tasks.messages import Message, assistant_calling, for_template, in_parts


class Unreadable(Exception):
    """Why a row gives no sequence."""


@dataclass
class _Text:
    text: str
    turns: list[tuple[int, int]]
    """Where the assistant's begin and end."""
    images: int


@dataclass
class MarkedSequence:
    tokens: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    """Their digests. All of them come before the first marked token."""


def _common_length(first: str, second: str) -> int:
    differences = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


class ConversationEncoder:
    def __init__(self, folder: Path, job: Job, read_image: Callable[[str], bytes]) -> None:
        self._settings = job.prompts
        self._read_image = read_image
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=job.trust_remote_code)
        if not self._tokenizer.is_fast:
            raise YetoError(f"{job.model}: sft finds a turn's tokens by tokenizer.json, which it lacks. Add one.")
        sees = "vision_config" in read_config(folder) and any(folder.glob("*processor_config.json"))
        self._images = ImageReader(folder, torch.float32, job.trust_remote_code) if sees else None
        end_tokens = dict.fromkeys([self._tokenizer.eos_token_id, *stop_tokens(folder)])
        self._ends: list[str] = [self._tokenizer.decode([token]) for token in end_tokens if token is not None]
        self._closing = functools.cache(self._find_closing)

    def encode(self, row: Row) -> list[MarkedSequence]:
        return [self._tokenized(text, row.images[: text.images]) for text in self._texts(row)]

    def _render(self, messages: list[Message], tools: Any = None, *, asks: bool) -> str:
        messages = [for_template(message) for message in messages]
        try:
            text = self._tokenizer.apply_chat_template(
                [in_parts(message, lambda: {"type": "image"}) for message in messages] if self._images else messages,
                chat_template=self._images.template if self._images else None,
                tools=tools,
                tokenize=False,
                **self._settings.template_options | {"add_generation_prompt": asks},
            )
        except Exception as error:  # a template may raise anything
            raise Unreadable(f"the chat template refuses its messages: {error}") from None
        return str(text)

    def _texts(self, row: Row) -> list[_Text]:
        """A new one begins where the template has rewritten an earlier turn, as by dropping its reasoning.

        So each turn is learned once, after the very prompt that it would be sampled from.
        """
        tools = row.extra_info.get("tools")
        texts: list[_Text] = []
        for number, message in enumerate(row.messages):
            if message["role"] != "assistant" or not number:
                continue
            earlier = row.messages[:number]
            asked = self._render(earlier, tools, asks=True)
            answered = self._render([*earlier, message], tools, asks=False)
            start = len(asked) if answered.startswith(asked) else _common_length(asked, answered)
            text = answered[:start] + self._closed(answered[start:], calls=bool(message.get("tool_calls")))
            images = sum(told["content"].count(IMAGE_MARK) for told in earlier) if row.images else 0
            goes_on = texts and texts[-1].images == images and text[:start].startswith(texts[-1].text)
            earlier_turns = texts.pop().turns if goes_on else []
            texts.append(_Text(text, [*earlier_turns, (start, len(text))], images))
        return texts

    def _closed(self, turn: str, *, calls: bool) -> str:
        """Up to the token that ends it. What the template writes after that is not the model's to say."""
        trimmed = turn.rstrip()
        end = next((end for end in self._ends if trimmed.endswith(end)), None)
        if end is None:
            return turn + self._closing(calls)
        before = trimmed.removesuffix(end).rstrip()
        return before if before.endswith(tuple(self._ends)) else trimmed  # Phi's also ends the whole text

    def _find_closing(self, calls: bool) -> str:
        """Some templates, such as GLM's, end a turn only by the token that opens the next."""
        turn = assistant_calling([("tool", {})]) if calls else {"role": "assistant", "content": "b"}
        following = {"role": "tool", "name": "tool", "tool_call_id": "call00000"} if calls else {"role": "user"}
        chat = [{"role": "user", "content": "a"}, turn, following | {"content": "@@"}]
        before_next = self._render(chat, asks=False).rpartition("@@")[0]
        last_end = max(self._ends, key=before_next.rfind)
        return last_end if last_end in before_next else self._ends[0]

    def _tokenized(self, text: _Text, images: list[str]) -> MarkedSequence:
        encoded = self._tokenizer(text.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        is_in_turn = bytearray(len(text.text))
        for start, end in text.turns:
            is_in_turn[start:end] = b"\1" * (end - start)
        # A token may straddle a turn's start. Offsets may leave out a token's spaces, or be empty for a lone one.
        mask = [is_in_turn[max(end - 1, 0)] for _, end in encoded["offset_mapping"]]
        sequence = MarkedSequence(encoded["input_ids"], mask)
        if 1 not in mask or mask[0]:
            raise Unreadable("the chat template writes no prompt before the assistant's turn")
        return self._with_images(sequence, images) if images else sequence

    def _with_images(self, sequence: MarkedSequence, digests: list[str]) -> MarkedSequence:
        """The one token that stands for each image becomes that image's tokens."""
        if not self._images:
            raise Unreadable("it has images, and the model has no processor for them")
        mark = self._tokenizer.convert_tokens_to_ids(str(self._images.processor.image_token))
        first_marked = sequence.mask.index(1)
        if not sequence.tokens.count(mark) == sequence.tokens[:first_marked].count(mark) == len(digests):
            raise Unreadable("its images must all be in what the assistant is told")
        options = self._settings.image_options
        expansions = iter([self._images.pixels([self._read_image(digest)], options)[0] for digest in digests])
        parts = (next(expansions) if token == mark else [token] for token in sequence.tokens[:first_marked])
        prompt = list(itertools.chain.from_iterable(parts))
        mask = [0] * len(prompt) + sequence.mask[first_marked:]
        return MarkedSequence(prompt + sequence.tokens[first_marked:], mask, digests)
