"""How a model marks its reasoning off from what it says. The marks come from its chat template."""

import re
from dataclasses import dataclass

TAG = re.compile(r"<[^<>]*>|\[[A-Z_/]+\]")


@dataclass(frozen=True)
class ReasoningForm:
    """A turn is `opening`, the reasoning, `closing` and the content. The default is DeepSeek's and Qwen's."""

    opening: str = "<think>\n"
    closing: str = "\n</think>\n\n"
    plain_opening: str = ""
    """What begins a turn without reasoning, where the two are messages of their own, as in gpt-oss's channels."""
    content_end: str = ""
    """The tag that follows the content."""
    header: str = ""
    """What opens the assistant's turn. After a tool's result, some templates leave it for the model to write."""

    @property
    def end(self) -> str:
        """The mark that ends the reasoning."""
        tag = TAG.search(self.closing)
        return tag[0] if tag else self.closing.strip()

    @property
    def is_bracketed(self) -> bool:
        """Whether two tags enclose the reasoning, and have no other use."""
        return bool(TAG.fullmatch(self.closing.strip()))

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening.strip())

    def is_closed_by(self, prompt: str) -> bool:
        """Whether the prompt has ended the reasoning for the model, as with `enable_thinking: false`."""
        return self.is_bracketed and prompt.rstrip().endswith(self.end)

    def divide(self, turn: str, *, begins_inside: bool = False) -> tuple[str, str]:
        """A turn's reasoning, and all that follows it. `begins_inside` is whether its prompt opened the reasoning."""
        opening = self.opening.strip()
        turn = turn.removeprefix(self.header)
        if begins_inside:
            turn = self.opening + turn
        if self.is_bracketed:
            before, _, after = turn.rpartition(self.end)
            said, _, unfinished = after.partition(opening)
            return (before.replace(opening, "", 1) + unfinished).strip(), said
        between = self.closing.partition(self.end)[2].removesuffix(self.plain_opening)
        block = re.compile(rf"\s*(?:{re.escape(between)})?\s*{re.escape(opening)}(.*?)({re.escape(self.end)}|\Z)", re.S)
        thoughts = []
        position = 0
        while match := block.match(turn, position):
            thoughts.append(match[1].strip())
            position = match.end()
        return "\n\n".join(thoughts), turn[position:]

    def content(self, said: str, *, precedes_calls: bool = False) -> str:
        """What follows the reasoning, without the template's marks around it."""
        tags = TAG.findall(self.closing)[1:]
        if tags:
            _, mark, content = said.partition(tags[-1])
            if precedes_calls:  # only a message that has ended is content; the rest is the header of a call
                content, end, _ = content.partition(self.end)
                return content if end else ""
            said = content if mark else said
        return said.removesuffix(self.content_end)


KNOWN_FORMS = (ReasoningForm("<|channel>thought\n", "\n<channel|>"), ReasoningForm())
"""For templates that never write reasoning, and at most strip it: Gemma 4's, and everyone else's."""
