"""A job's inputs, read and checked on this machine before any node is contacted."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from packaging.requirements import InvalidRequirement, Requirement

from yeto.config.harbor import SHELL, harbor_names
from yeto.config.job import Job, library_of, model_key
from yeto.config.nodes import Inventory, Island
from yeto.config.sections.rewards import AUTO, JUDGE
from yeto.errors import BadInput, quoted
from yeto.exchange.journal.launch import SourceRun
from yeto.exchange.models.model_checks import ModelCheck
from yeto.exchange.models.parameter_shapes import ParameterShapes
from yeto.exchange.nodes.folders import FolderSource, fingerprint
from yeto.families import text_config
from yeto.plan.formats import require_decoder, require_trainable
from yeto.plan.heads import require_fitting_head
from yeto.plan.judge import require_fitting_questions, served_judge, with_judge_on_shared_cards
from yeto.plan.model_check import check_model, checked_config, require_trust
from yeto.plan.served import Served
from yeto.plan.teacher import CheckedModel, check_teacher, served_teacher, within_teachers_modes
from yeto.plan.trainer.memory import ModelShapes
from yeto.quant.classifier import as_classifier
from yeto.quant.files.checkpoint import read_config
from yeto.quant.hubs import download
from yeto.quant.source import Source
from yeto.tasks.chat.lessons import Unreadable
from yeto.tasks.data.dataset import conversations_in
from yeto.tasks.data.lengths import TokenCounter, chat_template, takes_parts
from yeto.tasks.data.preprocess import Data, prepare_data
from yeto.tasks.environments.libraries import require_installed
from yeto.tasks.environments.observation import Observation
from yeto.tasks.harness.files import COMMAND, command_bundle
from yeto.tasks.smoke_test import FunctionFails, LacksModule, LacksSomething, require_used_sandbox, try_functions
from yeto.tasks.workers.function_files import listed_files, split_function, with_listed_files
from yeto.tasks.workers.own_algorithm import try_own_algorithm

ResultT = TypeVar("ResultT")
ReadRows = Callable[[Job, TokenCounter | None], Data]


@dataclass
class Inputs:
    job: Job
    data: Data = field(init=False)
    functions: dict[str, dict[str, bytes]] = field(default_factory=dict)
    """For each reward, tool and environment of the user's, the files that travel with it."""
    folders: dict[str, FolderSource] = field(default_factory=dict)
    config: dict[str, Any] | None = None
    """The model's. None while only the nodes have it."""
    parameter_shapes: ParameterShapes | None = None
    deferred: list[str] = field(default_factory=list)
    """Checks that this machine can't make, and leaves to the nodes."""
    trains: bool = True
    """False for an evaluation, which serves the model as it is."""
    model_check: ModelCheck | None = None
    first_prompt: str | None = None
    """As the model's chat template writes it."""
    first_lessons: list[str] = field(default_factory=list)
    """In SFT, the first row's sequences, with what is learned marked."""
    function_places: dict[str, str] = field(default_factory=dict)
    """Where each of `functions` is among its files, as `path:name`."""
    packages: list[str] = field(default_factory=list)
    """The requirements of the user's code, and of the environments' libraries."""
    teacher: CheckedModel | None = None
    """If it runs on the trainer's cards."""
    critic: CheckedModel | None = None
    """If critic.model names another model than the policy's."""
    served: dict[str, Served] = field(default_factory=dict)
    """By role, the models that have islands of their own."""
    source_runs: dict[str, SourceRun] = field(default_factory=dict)
    """For those of the job's models that named a run."""
    token_counter: TokenCounter | None = None

    @property
    def trainer_functions(self) -> list[str]:
        """The user's functions that the trainer runs. The samplers run the others."""
        return [name for name in (self.job.algorithm.loss, self.job.algorithm.advantage) if name and self.trains]

    @property
    def may_have_images(self) -> bool:
        """An environment can show one at any turn."""
        sees = "vision_config" in (self.config or {})
        return bool(self.data.first_with_images or (self.job.has_episodes and sees))

    @property
    def beside_policy(self) -> list[CheckedModel]:
        """The other models on the trainer's cards."""
        return [model for model in (self.teacher, self.critic) if model]

    @property
    def critic_shapes(self) -> ModelShapes | None:
        shapes = self.critic.model_check.parameter_shapes if self.critic else None
        return ModelShapes(self.critic.config, shapes) if self.critic and shapes else None

    def identity_of(self, key: str) -> str | None:
        return self.folders[key].identity if key in self.folders else None

    def count_steps(self, steps_before: int = 0) -> None:
        """With `epochs`, set the job's last step. A run that starts from a checkpoint has taken `steps_before`."""
        job = self.job
        if job.epochs:
            own_steps = max(1, job.epochs * self.data.rows.dataset.rows // job.rollout.prompts_per_step)
            self.job = job.model_copy(update={"steps": steps_before + own_steps})

    def take_model_check(self, model_check: ModelCheck | None) -> None:
        """Add the model check's findings to the config, or refuse the model."""
        if model_check and self.config:
            self.config = checked_config(self.job, self.config, model_check)
            self.model_check = model_check
            self.parameter_shapes = model_check.parameter_shapes


def read_inputs(
    job: Job, inventory: Inventory, cache: Path, *, trains: bool = True, read_rows: ReadRows = prepare_data
) -> Inputs:
    """Read and check the job's model, rows and functions. `cache` is the folder for model checks."""
    inputs = Inputs(job, trains=trains)
    _collect_functions(inputs)
    model = _find_folder(inputs, inventory, "model", job.model)
    for key, name in (("template", job.release.template), ("awq", job.release.awq)):
        if name and trains:
            _find_folder(inputs, inventory, key, name)

    token_counter = _token_counter(inputs, model)
    inputs.token_counter = token_counter
    inputs.data = read_rows(job, token_counter)
    if token_counter and job.tools.functions:
        _require_readable_calls(job, token_counter)
    if harbor_names(job):
        inputs.deferred.append("the Harbor tasks' solutions and tests, which run on the sampler nodes")
    if job.prompts.record and trains:
        inputs.deferred.append("the run that prompts.record names, which is in the store")
    inputs.count_steps()
    require_images_supported(inputs)
    beginnings: dict[str, Observation] = {}
    if job.method.has_samplers:
        beginnings = _try_here(inputs, inventory.samplers[0], inventory, _try_samplers_functions) or {}
    if inputs.trainer_functions:
        _try_here(inputs, inventory.trainer, inventory, _try_trainers_functions)
    _check_beginnings(inputs, beginnings, token_counter)
    if token_counter:
        _show_first_row(inputs, beginnings, token_counter)

    if trains and inputs.config:
        assert model
        inputs.take_model_check(check_model(job, inputs.config, model, cache))
        require_trainable(job, inputs.config, inventory)
    elif model:
        require_trust(job, model)
    if inputs.config:
        require_fitting_head(job, inputs.config, inputs.model_check)
    for key in ("teacher", "critic"):
        if trains and key in job.named_models:
            _find_token_reader(inputs, inventory, key, model, cache)
    if job.judge:
        _find_judge(inputs, inventory)
    if trains and not inputs.model_check:
        inputs.deferred.append(
            "the model check and the trainer's memory, which need the model's config.json and the `train` extra"
        )
    return inputs


def _find_token_reader(inputs: Inputs, inventory: Inventory, key: str, model: Path | None, cache: Path) -> None:
    """Find and check the teacher or the critic, which read the policy's own tokens."""
    job = inputs.job
    name = job.named_models[key]
    folder = _find_folder(inputs, inventory, key, name)
    if not folder or not model or not inputs.config:
        raise BadInput(f"{name}: the {key} and the model must both be on this machine or on a hub, to be compared.")
    if inputs.may_have_images:
        raise BadInput(f"{name}: a {key} reads only text, and this job may have images. Remove one of the two.")
    if inventory.of_role(key):
        inputs.served[key] = served_teacher(job, model, folder, inventory)
        return
    checked = check_teacher(job, model, inputs.config, folder, cache, key)
    if inputs.model_check:
        inputs.take_model_check(within_teachers_modes(inputs.model_check, checked))
    if key == "teacher":
        inputs.teacher = checked
        return
    inputs.critic = checked
    if not inputs.folders[key].on_hub:
        as_classifier(Source.open(folder))  # it refuses a head that cannot be trained


def _find_judge(inputs: Inputs, inventory: Inventory) -> None:
    job = inputs.job
    assert job.judge
    folder = _judge_folder(job)
    _find_folder(inputs, inventory, "judge", job.judge)
    if inputs.may_have_images and JUDGE in map(str.lower, job.reward_functions):
        raise BadInput(
            f"{job.judge}: a judge reads only text, and this job may have images. Write a reward that takes `judge`."
        )
    served = inputs.served["judge"] = served_judge(job, inputs.config or {}, folder, inventory)
    node = inventory.samplers[0].members[0].node
    if "reward" not in node.skip_checks:
        require_fitting_questions(job, served.config, inputs.data.rows_to_try, node.env if node.is_local else None)


def _judge_folder(job: Job) -> Path:
    assert job.judge
    folder = model_folder(job.judge, "judge")
    if not folder.is_dir():
        raise BadInput(f"{folder}: is not a folder on this machine, which must read the judge. Correct `judge`.")
    return folder


def with_judge_placed(inventory: Inventory, job: Job) -> Inventory:
    """The inventory with an island for the job's judge, if it has one. `job` names folders, and no runs."""
    if not job.judge or inventory.of_role("judge"):
        return inventory
    return with_judge_on_shared_cards(inventory, job, read_config(_judge_folder(job)))


def _collect_functions(inputs: Inputs) -> None:
    job = inputs.job
    rewards = [name for name in job.reward_functions if name.lower() not in (AUTO, JUDGE)]
    classes = [name for name in job.environments if not library_of(name) and name != SHELL]
    listed = listed_files(job.files)
    for kind, names in (
        ("reward", rewards),
        ("tool", job.tools.functions),
        ("environment", classes),
        ("harness", [job.harness.function] if job.harness and job.harness.function else []),
        ("function", inputs.trainer_functions),
    ):
        for name in names:
            file, function = split_function(name, kind)
            if file:
                place, inputs.functions[name] = with_listed_files(file, listed)
                inputs.function_places[name] = f"{place}:{function}"
    if job.harness and job.harness.command:
        place, bundle = command_bundle(job.harness, listed)
        if bundle:
            inputs.functions[COMMAND] = bundle
            inputs.function_places[COMMAND] = place
    if listed and not inputs.functions:
        raise BadInput(f"{job.files[0]}: no file of code is there to read it. Remove `files` from the job.")
    libraries = [require_installed(name) for name in job.environments if library_of(name)]
    inputs.packages = [*map(_checked_requirement, job.packages), *dict.fromkeys(libraries)]


def _checked_requirement(text: str) -> str:
    try:
        return str(Requirement(text))
    except InvalidRequirement:
        raise BadInput(f"packages: pip cannot read {quoted(text)}. Write one such as sympy>=1.12.") from None


def _require_readable_calls(job: Job, token_counter: TokenCounter) -> None:
    try:
        token_counter.require_readable_calls()
    except BadInput as error:
        raise BadInput(f"{job.model}: {error}") from None


def _player(job: Job, source: str) -> str:
    """What plays the source's episodes, for a message."""
    return f"harness {job.harness.name}" if job.harness else f"environment {job.environment_for(source)}"


def _check_beginnings(inputs: Inputs, beginnings: dict[str, Observation], token_counter: TokenCounter | None) -> None:
    job = inputs.job
    for source, beginning in beginnings.items():
        place = f"The {_player(job, source)}"
        if any("images" in message for message in beginning.messages):
            inputs.data.first_with_images = inputs.data.first_with_images or place
            require_images_supported(inputs)
        if token_counter and beginning.tools:
            _require_readable_calls(job, token_counter)
        try:
            length = 0
            if token_counter and beginning.messages:
                length = token_counter.count(beginning.messages, beginning.tools)
                token_counter.require_all_written(beginning.messages)
        except Unreadable as refusal:
            raise BadInput(f"{place}, at its start: {refusal}") from None
        if length > job.rollout.max_prompt_tokens:
            raise BadInput(f"{place}: its first messages have {length:,} tokens. Raise rollout.max_prompt_tokens.")


def _show_first_row(inputs: Inputs, beginnings: dict[str, Observation], token_counter: TokenCounter) -> None:
    row = next(inputs.data.rows.decoded())
    if inputs.job.method.rows_hold_answers:
        tools = row["extra_info"].get("tools")
        chats = conversations_in(row)
        if inputs.job.method.scalar_head:
            inputs.first_lessons = [token_counter.scored_text(chat, tools) for chat in chats]
            inputs.first_prompt = inputs.first_lessons[0]
            return
        sides = [token_counter.lessons(chat, tools, has_images="images" in row) for chat in chats]
        inputs.first_prompt = sides[0][-1].text
        inputs.first_lessons = [lesson.marked() for lessons in sides for lesson in lessons]
        return
    beginning = beginnings.get(row["data_source"], Observation())
    messages = beginning.messages or row["messages"]
    try:
        inputs.first_prompt = token_counter.prompt(messages, beginning.tools) if messages else None
    except Unreadable as refusal:  # its messages alone have passed
        raise BadInput(f"The tools of the {_player(inputs.job, row['data_source'])}: {refusal}") from None


def _try_samplers_functions(inputs: Inputs, env: Mapping[str, str] | None) -> dict[str, Observation]:
    rows = inputs.data.rows_to_try
    beginnings = asyncio.run(try_functions(inputs.job, {}, rows, env))
    if inputs.trains:  # an evaluation may take the job to rows that need none
        asyncio.run(require_used_sandbox(inputs.job, rows, env))
    return beginnings


def _try_trainers_functions(inputs: Inputs, env: Mapping[str, str] | None) -> None:
    asyncio.run(try_own_algorithm(inputs.job, {}, env))


def _try_here(
    inputs: Inputs, island: Island, inventory: Inventory, trial: Callable[[Inputs, Mapping[str, str] | None], ResultT]
) -> ResultT | None:
    """Run a trial of the user's code on this machine.

    A failure counts only if the island's first node would meet it too. The preflight tries the code on every node.
    """
    node = island.members[0].node
    if "reward" in node.skip_checks:
        return None
    is_this_machine = node.is_local and node.runtime == "host"
    has_other_environment = bool(node.setup or (node.env and not is_this_machine))
    try:
        return trial(inputs, node.env if is_this_machine else None)
    except FunctionFails as failure:
        may_have_more = isinstance(failure, LacksSomething) and not _all_here(inventory, island.role)
        may_get_module = isinstance(failure, LacksModule) and bool(inputs.job.packages)
        if not has_other_environment and not may_have_more and not may_get_module:
            raise
        what = "the reward and the tools" if island.role == "sampler" else "the loss and the advantage"
        inputs.deferred.append(f"{what}, which need something that this machine lacks ({str(failure).splitlines()[0]})")
        return None


def require_images_supported(inputs: Inputs) -> None:
    place = inputs.data.first_with_images
    if place and inputs.config and "vision_config" not in inputs.config:
        raise BadInput(f"{place}: has an image, and {inputs.job.model} reads only text. Use a vision-language model.")


def _token_counter(inputs: Inputs, folder: Path | None) -> TokenCounter | None:
    job = inputs.job
    if folder:
        inputs.config = inputs.config or read_config(folder)
        if inputs.trains:
            require_decoder(job, inputs.config)
        if not chat_template(folder):
            raise BadInput(
                f"{job.model}: has no tokenizer with a chat template. Use an instruct model, "
                "or add chat_template.jinja."
            )
        with contextlib.suppress(ValueError):
            positions = text_config(inputs.config).get("max_position_embeddings") or job.longest_row
            limit = min(job.longest_row, positions)
            return TokenCounter(folder, job.prompts.template_options, limit, in_parts=takes_parts(folder))
    inputs.deferred.append("the prompts' lengths, which need the model's tokenizer.json; the samplers drop long ones")
    return None


def _all_here(inventory: Inventory, role: str) -> bool:
    nodes = [member.node for island in inventory.islands if island.role == role for member in island.members]
    return all(node.is_local and node.runtime == "host" and not node.python for node in nodes)


def model_folder(name: str, key: str = "model") -> Path:
    """Where this machine has the model's config, fetched if it is a hub's."""
    if Path(name).is_absolute():
        return Path(name)
    if not download.is_hub_name(name):
        raise BadInput(
            f"The {key} {name!r} is neither a folder beside the job file nor a hub name. Correct `{model_key(key)}`."
        )
    return download.fetch(name, weights=False)


def _find_folder(inputs: Inputs, inventory: Inventory, key: str, name: str) -> Path | None:
    folder = model_folder(name, key)
    if not Path(name).is_absolute():
        inputs.folders[key] = FolderSource(name=name, on_hub=True, identity=folder.name)
    elif folder.exists() or _all_here(inventory, "trainer"):
        if not folder.is_dir():
            raise BadInput(f"{folder}: is not a folder. Correct `{model_key(key)}` in the job.")
        inputs.folders[key] = FolderSource(name=name, identity=fingerprint(folder))
        if key == "model" and inputs.trains:
            inputs.config = Source.open(folder).config
    else:
        inputs.folders[key] = FolderSource(name=name)
        inputs.deferred.append(f"the {key} {name}, which is not on this machine and must be on the trainer's nodes")
        return None
    return folder
