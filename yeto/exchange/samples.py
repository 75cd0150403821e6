"""A prompt's group of answers, as a sampler appends it to its shard."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from yeto.exchange.records import Part, Record
from yeto.exchange.routes import Routes

Token = Annotated[int, Field(ge=0, lt=2**31)]
DropKind = Literal[
    "row", "engine", "reward", "environment", "harness", "sandbox", "teacher", "malformed", "filtered", "age"
]
"""The REASON of the metrics `dropped/REASON`."""
ImageDigest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class OwnPrompt(Part):
    """The prompt of a sequence that does not begin with its group's."""

    tokens: list[Token] = Field(min_length=1)
    images: list[ImageDigest] = Field(default_factory=list)
    routes: Routes | None = None

    @model_validator(mode="after")
    def _routes_fit(self) -> "OwnPrompt":
        if self.routes and self.routes.tokens != len(self.tokens):
            raise ValueError("routes and tokens differ in length")
        return self


class TokenSequence(Part):
    """What follows a prompt: the tokens that the policy sampled, and between its turns those that it was told."""

    tokens: list[Token] = Field(min_length=1)
    logprobs: list[Annotated[float, Field(le=1e-3)]]
    """The sampler's, after temperature."""
    mask: list[Literal[0, 1]]
    """1 for each token that the policy sampled."""
    releases: list[tuple[int, int]] = Field(min_length=1)
    """Runs of tokens, each as the step of the release that sampled it and its length."""
    routes: Routes | None = None
    """For its tokens from the first on. The last is never an input, and has none."""
    prompt: OwnPrompt | None = None
    teacher_logprobs: list[float] | None = Field(default=None, exclude=True)
    """The trainer adds those of a teacher's island, which are stored apart."""

    @model_validator(mode="after")
    def _lengths_agree(self) -> "TokenSequence":
        if not len(self.tokens) == len(self.logprobs) == len(self.mask) == sum(count for _, count in self.releases):
            raise ValueError("tokens, logprobs, mask and releases differ in length")
        if self.routes and self.routes.tokens >= len(self.tokens):
            raise ValueError("routes has more rows than the answer has inputs")
        return self


class TurnSpan(Part):
    """Where the tokens of one of the policy's turns are trained."""

    sequence: int = Field(ge=0)
    """Its place in `Answer.sequences`."""
    start: int = Field(ge=0)
    end: int = Field(ge=0)
    """The turn is `tokens[start:end]` of that sequence."""
    reward: float = 0
    """What the environment gave for it. The answer's reward includes this."""


class ChatEntry(Part):
    """A message of an episode, for people to read. Two messages with one parent begin two branches."""

    parent: int | None = None
    """The place of the message before it. None begins a conversation."""
    role: str
    content: str = ""
    reasoning: str | None = None
    calls: list[tuple[str, str]] = Field(default_factory=list)
    """Each tool's name, and its arguments as JSON."""
    images: list[ImageDigest] = Field(default_factory=list)
    is_sampled: bool = False
    """Whether the policy wrote it in this episode."""


class Answer(TokenSequence):
    """One episode. Its own tokens are those of its first sequence, which is usually its only one."""

    reward: float
    text: str
    truncated: bool
    extras: dict[str, float] = Field(default_factory=dict)
    """The other numbers in the reward's dict."""
    tool_turns: int = 0
    """How often tools or the environment answered, and the model went on."""
    later_sequences: list[TokenSequence] = Field(default_factory=list)
    """One begins wherever the model was shown something other than the tokens so far."""
    turn_rewards: list[float] = Field(default_factory=list)
    """What each of the environment's steps gave, or the one score of a harness."""
    has_harness_score: bool = False
    """Whether its harness scored it. The job's reward is then not called."""
    turns: list[TurnSpan] = Field(default_factory=list)
    """The policy's turns, in the order in which they ended. Without them, time follows the order of the sequences."""
    chat: list[ChatEntry] = Field(default_factory=list)
    """Every message of an episode with tools, an environment or a harness. A parent stands before its children."""
    opening: list[dict[str, Any]] | None = None
    """The first messages, if the environment gave others than the row's."""
    failure: str | None = None
    """How it made its reward or its environment fail. It then has rollout.failure_reward."""
    incident: str | None = None
    """What went wrong in its episode, which was scored all the same."""

    @property
    def sequences(self) -> list[TokenSequence]:
        return [self, *self.later_sequences]

    @property
    def length(self) -> int:
        return sum(len(sequence.tokens) for sequence in self.sequences)

    @property
    def sampled_tokens(self) -> int:
        return sum(sum(sequence.mask) for sequence in self.sequences)


class CallCounts(Part):
    """The calls of one kind of users' code."""

    calls: int = 0
    failures: int = 0
    seconds: float = 0


class Group(Record):
    prompt: int
    row: int = 0
    island: str = ""
    prompt_tokens: list[Token] = Field(default_factory=list)
    images: list[ImageDigest] = Field(default_factory=list)
    """Their digests."""
    answers: list[Answer] = Field(default_factory=list)
    release_digest: str = ""
    """Of the files that the sampler built and served."""
    seconds: float = Field(default=0, ge=0)
    """Its share of the time that the sampler was busy."""
    dropped: str | None = None
    """Why there are no answers."""
    drop_kind: DropKind = "row"
    prompt_routes: Routes | None = None
    release_s: float | None = Field(default=None, ge=0)
    """How long its sampler's last change of weights took to reach every replica."""
    pause_s: float | None = Field(default=None, ge=0)
    """The longest that one of them stood still for it."""
    calls: dict[str, CallCounts] = Field(default_factory=dict)
    """By `reward`, `tools`, `environment` and `harness`: the calls that its sampler has made since its last group."""
    data_source: str = ""
    latency_s: float = Field(default=0, ge=0)
    """From the start of its rollout until it was scored."""
    engine_s: float = Field(default=0, ge=0)
    """The longest that one of its answers waited for engines, for a free replica too."""
    input_tokens: int = 0
    """The prompt tokens of all the requests that sampled it."""
    cached_tokens: int = 0
    """Those of them that engines took from their caches."""

    @model_validator(mode="after")
    def _routes_fit_the_prompt(self) -> "Group":
        if self.prompt_routes and self.prompt_routes.tokens != len(self.prompt_tokens):
            raise ValueError("prompt_routes and prompt_tokens differ in length")
        return self

    @property
    def oldest_release(self) -> int:
        return min(step for sequence in self.sequences for step, _ in sequence.releases)

    @property
    def sequences(self) -> list[TokenSequence]:
        return [sequence for answer in self.answers for sequence in answer.sequences]

    def prompt_length(self, sequence: TokenSequence) -> int:
        return len(sequence.prompt.tokens if sequence.prompt else self.prompt_tokens)
