"""One sequence of an episode: a prompt, and the turns that go on from its very tokens."""

from dataclasses import dataclass, field

from yeto.exchange.samples import OwnPrompt, TokenSequence
from yeto.sampler.rollouts.generation import Generation, PartialAnswer, end_tokens
from yeto.sampler.rollouts.image_prompt import ImagePrompt


def _squeezed(text: str) -> str:
    """The text without white space, which templates change when they trim a turn or write its calls."""
    return "".join(text.split())


@dataclass
class EpisodeSequence(Generation):
    partial: PartialAnswer = field(default_factory=lambda: PartialAnswer(0))
    speaker: str = ""
    images: list[str] = field(default_factory=list)

    def begin(self, prompt: list[int], image_prompt: ImagePrompt | None, *, is_first: bool) -> bool:
        """Set the sequence's prompt. Returns False if that leaves the model no room."""
        self._prompt = prompt
        self._image_prompt = image_prompt
        if is_first:
            self._require_short_prompt()
        return not self.is_full

    @property
    def is_full(self) -> bool:
        return self._tokens_left(self.partial) <= 0

    @property
    def release_digest(self) -> str:
        return self._digest

    async def way_to(self, prompt: list[int]) -> list[int] | None:
        """What must follow this sequence so that it reads as `prompt`. None if that shows the past otherwise.

        The model may have spelled its text in other tokens than the tokenizer would. So the two are cut at the end of
        its last turn, and compared as text.
        """
        whole = self._prompt + self.partial.tokens
        if prompt[: len(whole)] == whole:
            return prompt[len(whole) :]
        ends = await self.ask_for_release(end_tokens)
        has_end_token = self.partial.has_end_token
        body = whole[: len(whole) - has_end_token]
        earlier_ends = sum(token in ends for token in body)
        cut = next(iter([place for place, token in enumerate(prompt) if token in ends][earlier_ends:]), None)
        if cut is None or (has_end_token and prompt[cut] != whole[-1]):
            return None
        if _squeezed(await self.decode(prompt[:cut])) != _squeezed(await self.decode(body)):
            return None
        return prompt[cut + has_end_token :]

    def tell(self, tokens: list[int]) -> bool:
        """Add what the model is told. Returns False, and adds nothing, if that leaves the model no room."""
        if len(tokens) >= self._tokens_left(self.partial):
            return False
        self.partial.tell(tokens)
        return True

    async def take_turn(self) -> str:
        """Sample a turn, and return its text. Special tokens stay, since calls are written with them."""
        await self._sample([self.partial])
        await self._finish_turn(self.partial)
        return await self.decode(self.partial.said)

    def _tokens_left_in_turn(self, partial: PartialAnswer) -> int:
        limit = self._job.rollout.max_turn_tokens or self._job.rollout.max_new_tokens
        return min(self._tokens_left(partial), limit - (len(partial.tokens) - partial.turn_start))

    async def stored(self) -> TokenSequence:
        partial = self.partial
        prompt_routes = await self._stored_routes(partial, slice(len(self._prompt)))
        return TokenSequence.model_validate(
            {
                "tokens": partial.tokens,
                "logprobs": partial.logprobs,
                "mask": partial.mask,
                "releases": partial.releases,
                "routes": await self._stored_routes(partial, slice(len(self._prompt), None)),
                "prompt": OwnPrompt(tokens=self._prompt, images=self.images, routes=prompt_routes),
            }
        )
