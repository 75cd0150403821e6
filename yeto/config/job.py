"""The job: what to train, on what, and how."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from yeto.config.algorithm import AlgorithmConfig
from yeto.config.files.schema import AnyCase, OneOrMany, Section, Text, typed, written_as
from yeto.config.methods import FrozenModel, Method, method_of

Format = Annotated[Literal["bf16", "fp8", "w8a8", "w4a8"], AnyCase]
Backend = Literal["fsdp", "megatron"]
Offload = Literal["none", "optimizer", "full"]
Fused = Literal["auto"] | bool
Files = Annotated[Text | Annotated[tuple[Text, ...], Field(min_length=1)], written_as("a path, or a list of paths")]
BySource = Annotated[
    Text | Annotated[dict[str, Text], Field(min_length=1)], written_as("a name, or names by data_source")
]
UsersOptions = dict[str, Annotated[Any, BeforeValidator(typed)]]
PROBE_TOLERANCE: dict[Format, float] = {"bf16": 0.15, "fp8": 0.5, "w8a8": 0.5, "w4a8": 1.0}
LIBRARIES = ("verifiers", "reasoning_gym")
"""Their environments bring rows of their own."""
DATASET_PREFIX = "hf:"
_TRUNCATION = "It would cut the distribution that the log-probs describe, and bias every importance weight. Remove it."
VERL_NAMES = {
    "staleness_threshold": "rollout.staleness",
    "trigger_parameter_sync_step": "release.every",
    "require_batches": "trainer.mini_batches",
    "partial_rollout": "rollout.partial",
    "rollout_is": "algorithm.importance",
    "rollout_is_threshold": "algorithm.importance_cap",
    "rollout_is_batch_normalize": "algorithm.normalize_importance",
    "rollout_rs": "algorithm.rejection",
    "rollout_rs_threshold": "algorithm.rejection",
    "max_off_policy_threshold": "rollout.max_age",
    "loss_agg_mode": "algorithm.aggregation",
    "clip_ratio_low": "algorithm.clip_low",
    "clip_ratio_high": "algorithm.clip_high",
    "clip_ratio_c": "algorithm.dual_clip",
    "entropy_coeff": "algorithm.entropy_bonus",
    "kl_loss_coef": "algorithm.kl_weight",
    "kl_loss_type": "algorithm.kl_estimator",
    "norm_adv_by_std_in_grpo": "algorithm.normalize_advantages",
    "train_batch_size": "rollout.prompts_per_step",
    "max_prompt_length": "rollout.max_prompt_tokens",
    "max_response_length": "rollout.max_new_tokens",
    "ppo_max_token_len_per_gpu": "trainer.micro_batch_tokens",
    "fsdp_size": "trainer.shard_ranks",
    "ulysses_sequence_parallel_size": "trainer.sequence_parallel",
    "pipeline_model_parallel_size": "trainer.pipeline_parallel",
    "expert_model_parallel_size": "trainer.expert_parallel",
    "save_freq": "checkpoint.every",
    "test_freq": "validation.every",
}
# A `!` without `=` can only end an epoch. If it could be an operator too, matching would take exponential time.
_VERSION_BOUND = r"(===|[<>=!~]=|[<>])\s*(\d+!)?[\w.*+]+\s*(,\s*)?"
_REQUIREMENT = rf"[A-Za-z0-9][\w.-]*\s*(\[[\w, .-]+\]\s*)?({_VERSION_BOUND})*"
_Beta = Annotated[float, Field(ge=0, lt=1)]


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError("is not an encoding that Python knows. Write one such as gbk, big5 or cp1252") from None
    return name


def _requirement(text: str) -> str:
    """Only its look is checked here, since a node reads the job without the `packaging` library."""
    if not re.fullmatch(_REQUIREMENT, text):
        raise ValueError("must be a package's name, with or without versions, such as sympy>=1.12")
    return text


class OptimizerConfig(Section):
    lr: float = Field(default=1e-6, ge=0, le=1)
    """AdamW's peak learning rate."""
    schedule: Annotated[Literal["constant", "linear", "cosine"], AnyCase] = "constant"
    """`constant`, or `linear` or `cosine`, which fall towards zero over `steps`."""
    warmup_steps: int = Field(default=0, ge=0)
    """Steps over which the rate rises to its peak."""
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    """AdamW's decay of the gradient's mean and variance."""
    weight_decay: float = Field(default=0.01, ge=0)
    """AdamW's decoupled weight decay."""
    grad_clip: float = Field(default=1.0, gt=0)
    """The largest norm of a step's gradient."""


class RolloutConfig(Section):
    prompts_per_step: int = Field(default=8, ge=1, le=65_536)
    """Prompts in one step."""
    answers_per_prompt: int = Field(default=8, ge=1, le=1024)
    """Answers that are compared for each prompt. One is enough only where no reward's baseline is needed."""
    max_prompt_tokens: int = Field(default=512, ge=1)
    """Longer prompts are left out, and counted."""
    max_new_tokens: int = Field(default=256, ge=1)
    """The longest answer, with what its tools and its environment return."""
    max_turn_tokens: int | None = Field(default=None, ge=1)
    """The longest turn of the model's in an environment. One that is cut there goes to the environment as it is."""
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], OneOrMany, Field(max_length=16)] = ()
    """Strings that end the model's turn, and stay in its text. Tools and the environment go on."""
    temperature: float = Field(default=1.0, ge=0.01, le=100)
    """The sampling temperature. The trainer computes its log-probs at the same one."""
    format: Format | None = None
    """The release format of each sampler for which the inventory names none. Unless it is set, the plan chooses it."""
    staleness: float = Field(default=1.0, ge=0, le=64)
    """How many steps' worth of prompts the samplers may run ahead. With 0 they wait for each step."""
    max_age: int = Field(default=4, ge=0)
    """A group whose release is more steps older than its step is dropped. A step waits for one that is being scored."""
    partial: bool = True
    """A new release interrupts running answers, which go on under its weights. Otherwise it waits for them."""
    keep_special_tokens: bool = False
    """The reward sees the special tokens in an answer, such as `<answer>`, apart from the one that ends it."""
    reward_timeout_s: float = Field(default=60, gt=0)
    """The time limit of one call of the reward."""
    failure_reward: float | None = Field(default=None, ge=-1e30, le=1e30)
    """For an answer that makes its reward or environment fail. The default is the lower of 0 and its group's lowest."""
    reward_outage_s: float = Field(default=600, ge=0)
    """How long the run waits while the reward fails on every call. With 0, a call that raises drops its group."""
    reward_workers: int = Field(default=32, ge=1, le=1024)
    """The most processes that a sampler node starts for the rewards of one folder, and as many for its tools."""
    reward_calls: int | None = Field(default=None, ge=1)
    """The most calls of the reward at once in the whole run, as a judge's quota may demand. Each sampler gets one."""
    reward_memory_gib: float | None = Field(default=None, ge=0, le=1 << 20)
    """The memory of each process of a reward or a tool. The default is a quarter of the node's, and 0 is no limit."""


class PromptsConfig(Section):
    columns: dict[Literal["prompt", "answer", "data_source", "images"], Text] = Field(default_factory=dict)
    """Your own names for columns, such as `{prompt: problem, answer: solution}`."""
    system: str | None = None
    """A system message for each row that has none."""
    template_options: UsersOptions = Field(default_factory=dict)
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    image_options: UsersOptions = Field(default_factory=dict)
    """Settings for the model's image processor, such as `{do_image_splitting: false}`."""
    encoding: Annotated[Text, AfterValidator(_known_encoding)] | None = None
    """Of data files that are not in UTF-8 or UTF-16, such as `gbk`."""
    shuffle: bool = True
    """Shuffle the rows in each epoch, by `seed`."""
    weights: dict[str, Annotated[float, Field(gt=0, le=1e9)]] = Field(default_factory=dict)
    """Each `data_source`'s share of the prompts, such as `{maths: 3, code: 1}`. The default is its share of rows."""


class ToolsConfig(Section):
    functions: Annotated[tuple[Text, ...], OneOrMany] = ()
    """`file.py:function` for each tool that the model may call."""
    max_turns: int = Field(default=4, ge=1, le=1000)
    """Rounds of tool calls in one answer. In an environment, the model's turns."""
    max_calls: int = Field(default=4, ge=1, le=64)
    """Calls in one round. Any more are answered with an error."""
    max_output_characters: int = Field(default=1024, ge=16)
    """A longer result loses its middle."""
    timeout_s: float = Field(default=30, gt=0)
    """The time limit of one call of a tool, or of an environment's method."""


class ValidationConfig(Section):
    data: Files | None = None
    """Held-out rows, given as `data` is."""
    hold_out: int = Field(default=0, ge=0)
    """Hold out this many rows of `data` instead. A hash of the prompt chooses them, and they are never trained on."""
    every: int = Field(default=10, ge=1)
    """Steps between validations. There is one before the first step, and one after the last."""
    answers_per_prompt: int = Field(default=1, ge=1, le=1024)
    """The largest k of pass@k."""
    temperature: float = Field(default=0, ge=0, le=100)
    """The temperature of validation answers. 0 is greedy."""
    top_p: float = Field(default=1, gt=0, le=1)
    """Nucleus sampling for validation answers. It is allowed here, since nothing is trained on them."""
    bf16: bool = False
    """No longer needed, since `export` writes the weights that validation scores. `true` only gets a warning."""


class TrainerConfig(Section):
    match_grid: bool = True
    """Quantization-aware training: the forward pass uses the quantized weights that the samplers serve."""
    mini_batches: int = Field(default=1, ge=1)
    """Optimizer steps that a step's prompts are divided into."""
    micro_batch_tokens: int = Field(default=2048, ge=1)
    """Tokens in one forward pass on one rank. A longer sequence goes alone. Unless it is set, the plan chooses it."""
    offload: Annotated[Literal["auto"] | Offload, AnyCase, written_as("auto, none, optimizer or full")] = "auto"
    """What lives on the host: `none`, `optimizer` or `full`. `auto` lets the plan choose."""
    reduce_dtype: Annotated[Literal["fp32", "bf16"], AnyCase] = "fp32"
    """The precision in which the ranks add up their gradients. `bf16` halves that traffic and its buffer."""
    fp32_head: bool | None = None
    """The trainer and the samplers compute the logits in FP32. The default is on for `scalerl` alone."""
    fused: Annotated[Fused, AnyCase, written_as("auto, true or false")] = "auto"
    """[Fused kernels](kernels.md). `auto` takes those that are quicker on a card, and `true` all that are right."""
    activation_checkpointing: bool | None = None
    """Compute every layer again in the backward pass, or none. Unless it is set, `recomputed_layers` decides."""
    recomputed_layers: int | None = Field(default=None, ge=0)
    """How many of the first layers are computed again. Unless it is set, the plan chooses it with the layout."""
    shard_ranks: int | None = Field(default=None, ge=1)
    """Ranks that share one copy of the model. Fewer than all gives hybrid sharding."""
    sequence_parallel: int = Field(default=1, ge=1)
    """Ranks that share each micro-batch, by Ulysses. Unless it is set, the plan chooses it."""
    expert_parallel: int | None = Field(default=None, ge=1)
    """Ranks among which each layer's experts are divided. Unless it is set, the plan chooses it."""
    replay_routing: bool | None = None
    """Train each token with the experts that its sampler chose. The default is on wherever an engine reports them."""
    train_layers: int | None = Field(default=None, ge=1)
    """Train only this number of the last layers, and freeze the rest with the embeddings."""
    freeze_vision: bool = True
    """Leave a vision tower as it is."""
    profile_steps: Annotated[tuple[Annotated[int, Field(ge=1)], ...], OneOrMany] = ()
    """Steps of which the first rank saves a [profiler trace](large-models.md#measuring-a-run) to the store."""

    backend: Annotated[Backend, AnyCase] = "fsdp"
    """`fsdp`, which trains any model, or [`megatron`](megatron.md), which has pipeline stages."""
    pipeline_parallel: int | None = Field(default=None, ge=1)
    """Stages, with `megatron`. Unless it is set, the plan chooses it."""
    stage_layers: Annotated[tuple[Annotated[int, Field(ge=1)], ...], OneOrMany] = ()
    """The layers of each stage, such as `[11, 12, 12, 11]`. Unless it is set, the plan chooses it."""
    megatron_options: UsersOptions = Field(default_factory=dict)
    """[Settings](megatron.md) that go to Megatron or MindSpeed as they are."""

    @property
    def stages(self) -> int:
        return self.pipeline_parallel or len(self.stage_layers) or 1

    def recomputes(self, layers: int, on_cpu: bool) -> int:
        """How many layers are computed again, of the `layers` of a model or of one stage."""
        if self.recomputed_layers is not None:
            return min(layers, self.recomputed_layers)
        recomputes_all = not on_cpu if self.activation_checkpointing is None else self.activation_checkpointing
        return layers if recomputes_all else 0

    def fuses(self, on_cpu: bool) -> bool:
        return not on_cpu if self.fused == "auto" else self.fused

    def sums_gradients_on_card(self, layers: int) -> bool:
        """Whether an offloaded optimizer gets one sum for each update, and not the gradient of every pass.

        The sum takes memory, which a trainer that recomputes every layer may not have.
        """
        return self.offload == "optimizer" and self.recomputed_layers is not None and self.recomputed_layers < layers


class LoraConfig(Section):
    rank: int = Field(default=16, ge=1, le=1024)
    """The inner size of each matrix's two factors."""
    alpha: float = Field(default=32, gt=0)
    """The factors' product is scaled by this over the rank."""
    targets: Annotated[tuple[Text, ...], OneOrMany] = ()
    """Names such as `q_proj` or `experts`. The default is every linear in the layers, and the routed experts."""


class ReleaseConfig(Section):
    template: Text | None = None
    """A quantized checkpoint whose layout the quantized releases take, as in `yeto quant requant`."""
    awq: Text | None = None
    """A folder of AWQ factors, folded into the weights once, at load."""
    also: Annotated[tuple[Format, ...], OneOrMany] = ()
    """Formats to publish although no sampler needs them."""
    every: int = Field(default=1, ge=1)
    """Steps between releases."""
    full_every: int = Field(default=100, ge=1)
    """The number of releases from one full release to the next. Those between are deltas."""
    probe_tolerance: float | None = Field(default=None, gt=0)
    """The mean gap per token that an engine's [probe](samplers.md#the-probe) may have. The default is the format's."""

    def tolerance(self, format: Format) -> float:
        return self.probe_tolerance or PROBE_TOLERANCE[format]


class CheckpointConfig(Section):
    every: int = Field(default=50, ge=1)
    """Steps between checkpoints. A restarted trainer replays the steps since the last."""
    keep: int = Field(default=2, ge=1, le=1000)
    """How many checkpoints are kept. Samples from before the oldest are removed."""
    best: bool = False
    """Also keep the weights of the step with the best validation, for `export --step best`."""
    store: Text | None = None
    """A folder that every trainer node has mounted, in place of the run's store."""
    grace_s: float = Field(default=120, ge=0)
    """The time that a run which is being stopped has for a last checkpoint."""


class FaultsConfig(Section):
    max_restarts: int = Field(default=3, ge=0, le=1000)
    """Restarts of one island without progress. The next fault quarantines the node, or fails a run that needs it."""
    hang_s: float = Field(default=600, ge=1)
    """An engine or a trainer that has work and shows no progress for this time is restarted."""
    silence_s: float = Field(default=60, ge=5)
    """A node without a heartbeat for this time is lost. Cards are checked twice in that time."""
    shrink: bool = False
    """Let the trainer go on with fewer nodes when no spare is left, if the plan still fits."""
    hold_s: float = Field(default=1800, ge=1)
    """How long workers keep their cards while the store is in trouble. They start again once it is back."""


def library_of(environment: str) -> str | None:
    """Which of LIBRARIES an environment comes from. None for a class of the user's."""
    library, colon, _ = environment.partition(":")
    name = library.lower().replace("-", "_")
    return name if colon and name in LIBRARIES else None


class Job(Section):
    advice: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("top_p", "top_k", "min_p"), _TRUNCATION),
        **{theirs: f"That is verl's name. Use {ours}." for theirs, ours in VERL_NAMES.items()},
    }

    model: Text
    """A Hugging Face hub name, `modelscope:ORG/NAME`, a folder, or the name of a run in the store."""
    data: Files | None = None
    """JSON Lines, JSON, CSV, Excel or parquet: a file, a glob, a Hugging Face dataset's name, or a list of them."""
    reward: BySource | None = None
    """A built-in reward, `file.py:function` or `package.module:function`, or a mapping from `data_source` to those."""
    environment: BySource | None = None
    """`file.py:Class`, `verifiers:NAME` or `reasoning_gym:NAME`, or a mapping from `data_source` to those."""
    environment_options: UsersOptions = Field(default_factory=dict)
    """The [environment's](environments.md) own settings. With a mapping of environments, they go by source too."""
    teacher: Text | None = None
    """The model that is [distilled](post-training.md#distillation) into this one, named as `model` is."""
    files: Annotated[tuple[Text, ...], OneOrMany] = ()
    """Files, folders or globs that your rewards, tools and environments read. They travel with the code."""
    packages: Annotated[tuple[Annotated[Text, AfterValidator(_requirement)], ...], OneOrMany] = ()
    """The pip packages that your code imports, such as `sympy>=1.12`. A sampler node gets those that it lacks."""
    steps: int = Field(default=100, ge=1, le=10_000_000)
    """Steps in the run. The data is repeated as often as they need."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """Seeds the order of the prompts, and sampling."""
    epochs: int | None = Field(default=None, ge=1)
    """Passes over the data, in place of `steps`."""
    trust_remote_code: bool = False
    """Run the [code that comes with the model](models.md#a-models-own-code), on this machine and on every node."""
    prompts: PromptsConfig = PromptsConfig()
    tools: ToolsConfig = ToolsConfig()
    validation: ValidationConfig = ValidationConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    trainer: TrainerConfig = TrainerConfig()
    lora: LoraConfig | None = None
    release: ReleaseConfig = ReleaseConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    faults: FaultsConfig = FaultsConfig()

    @property
    def validates(self) -> bool:
        return bool(self.validation.data or self.validation.hold_out)

    @property
    def environments(self) -> list[str]:
        if isinstance(self.environment, dict):
            return list(dict.fromkeys(self.environment.values()))
        return [self.environment] if self.environment else []

    def environment_for(self, source: str) -> str | None:
        return self.environment.get(source) if isinstance(self.environment, dict) else self.environment

    def environment_options_for(self, source: str) -> dict[str, Any]:
        options = self.environment_options
        return options.get(source, {}) if isinstance(self.environment, dict) else options

    def validates_after(self, step: int) -> bool:
        """Whether the release of a step that the run itself took is validated."""
        return self.validates and (step == self.steps or self.has_passed(self.validation.every, step))

    @property
    def rescues(self) -> bool:
        """Whether a failed rank may leave a whole state behind, and its peers have time to save it."""
        return bool(self.trainer.shard_ranks and self.checkpoint.grace_s)

    @property
    def scores_before_update(self) -> bool:
        """Whether the old log-probs need a pass of their own.

        With one update the learning pass gives them too, unless a correction depends on the whole step.
        """
        if self.method.objective != "policy_gradient" and not self.algorithm.loss:
            return False
        settings = self.algorithm
        needs_whole_step = bool(settings.rejection) or settings.normalize_importance
        return self.trainer.mini_batches > 1 or needs_whole_step

    @property
    def method(self) -> Method:
        return method_of(self.algorithm.name)

    @property
    def frozen_models(self) -> list[FrozenModel]:
        is_needed: dict[FrozenModel, bool] = {
            "reference": self.algorithm.needs_reference,
            "teacher": bool(self.teacher),
        }
        return [model for model in is_needed if is_needed[model]]

    @property
    def is_scored(self) -> bool:
        return bool(self.reward or self.environment)

    @property
    def longest_row(self) -> int:
        """In tokens, with the answers that a row may hold."""
        if self.method.rows_hold_answers:
            return self.rollout.max_prompt_tokens + self.rollout.max_new_tokens
        return self.rollout.max_prompt_tokens

    @property
    def has_fp32_head(self) -> bool:
        return self.algorithm.name == "scalerl" if self.trainer.fp32_head is None else self.trainer.fp32_head

    @property
    def every_group_learns(self) -> bool:
        """Whether a group has a gradient even if its advantages are all 0."""
        settings = self.algorithm
        has_own_code = settings.loss or settings.advantage
        has_other_terms = settings.entropy_bonus or settings.kl_weight or self.teacher
        return self.method.objective != "policy_gradient" or bool(has_own_code or has_other_terms)

    def releases_after(self, step: int) -> bool:
        return step % self.release.every == 0 or step == self.steps

    def has_passed(self, interval: int, step: int) -> bool:
        """Whether a multiple of `interval` lies between the release before `step` and `step`."""
        previous_release = (step - 1) // self.release.every * self.release.every
        return step // interval > previous_release // interval
