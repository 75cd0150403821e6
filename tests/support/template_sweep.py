"""One chat template, through SFT and through an episode with tools and reasoning.

`python -m tests.support.template_sweep FOLDER` sweeps the `.jinja` files of a folder, such as TRL's `chat_templates`.
"""

import asyncio
import itertools
import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import tokenizers
import transformers

from tests.support.scripted import scripted
from yeto.config.job import Job
from yeto.errors import BadInput
from yeto.exchange.prompts import Row
from yeto.serving.client import Completion
from yeto.tasks.chat.messages import for_template
from yeto.tasks.data.lengths import TokenCounter
from yeto.tasks.data.preprocess import prepare_data
from yeto.trainer.sources.conversation_encoder import ConversationEncoder

# Those that the families' generation configs name. The first that a template has is its `eos_token`.
STOPS = re.compile(
    r"<\|(im_end|eot_id|eom_id|eot|return|call|END_OF_TURN_TOKEN|content_model_end_sampling|observation)\|>"
    r"|<(end_of_turn|end_of_utterance|turn\||/assistant|\|tool_response|.end.of.sentence.)>"
)
TAG = re.compile(r"<[^<>\s'\"{}]*[|\uff5c][^<>\s'\"{}]*>|</?(?:think|tool_call|\w+_of_\w+|assistant)>|\[/?[A-Z_]{4,}\]")
# An engine gives a vision model's template each content as a list of parts.
IN_PARTS = (
    "{%- set ns = namespace(all=[]) %}{% for m in messages %}"
    "{% set ns.all = ns.all + [{'role': m.role, 'content': [{'type': 'text', 'text': m.content}]}] %}"
    "{% endfor %}{% set messages = ns.all -%}"
)
ARGUMENTS = {"city": "Lima, Peru", "days": 3}
PARAMETERS = {"city": {"type": "string", "description": "Where."}, "days": {"type": "integer", "description": "Ahead."}}
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Gives the weather.",
        "parameters": {"type": "object", "properties": PARAMETERS, "required": list(PARAMETERS)},
    },
}
CALL = {"id": "call00000", "type": "function", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}
CHAT = [
    {"role": "user", "content": "How warm is Lima?"},
    {"role": "assistant", "content": "", "reasoning_content": "I must look.", "tool_calls": [CALL]},
    {"role": "tool", "content": "19 C", "tool_call_id": "call00000", "name": "weather"},
    {"role": "assistant", "content": "It is mild.", "reasoning_content": "Maybe 41."},
    {"role": "user", "content": "Thanks!"},
    {"role": "assistant", "content": "Any time."},
]
ENVIRONMENT = f"""
import json

class Weather:
    def __init__(self, row):
        self.log = row["log"]
        self.tools = [{TOOL!r}]
        self.replies = [[{CHAT[2]!r}], [{CHAT[4]!r}]]

    def reset(self):
        return [{CHAT[0]!r}]

    def step(self, message):
        with open(self.log, "a") as log:
            print(json.dumps(message), file=log)
        return {{"messages": self.replies.pop(0)}} if self.replies else {{"done": True}}
"""


def save_model(folder, template):
    """A tokenizer of bytes, with the template's tags as its special tokens."""
    stops = list(dict.fromkeys(match[0] for match in STOPS.finditer(template)))
    if "<|observation|>" in stops:  # GLM's turns end where the next begins
        stops.append("<|user|>")
    elif not stops and "<|end|>" in template:
        stops.append("<|end|>")
    stops.append("</s>")
    raw = tokenizers.ByteLevelBPETokenizer()
    special = list(dict.fromkeys(["<s>", *stops, *TAG.findall(template)]))
    raw.train_from_iterator(["a"], vocab_size=256, special_tokens=special, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=raw._tokenizer, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    try:
        takes_text = "Lima" in tokenizer.apply_chat_template(CHAT[:1], tokenize=False)
    except Exception:
        takes_text = False
    tokenizer.chat_template = template if takes_text else IN_PARTS + template
    tokenizer.save_pretrained(folder)
    config = {"model_type": "llama", "eos_token_id": tokenizer.convert_tokens_to_ids(stops)}
    (folder / "config.json").write_text(json.dumps(config))
    return tokenizer, tuple(stops)


def learned_turns(folder, tokenizer, options):
    """Each turn's prompt and text, as the trainer encodes them. The launch must have measured the same."""
    (folder / "rows.jsonl").write_text(json.dumps({"messages": CHAT, "tools": [TOOL]}))
    settings = {"algorithm": {"name": "sft"}, "prompts": {"template_options": options}}
    job = Job(model=str(folder), data=str(folder / "rows.jsonl"), rollout={"max_new_tokens": 9000}, **settings)
    counter = TokenCounter(folder, options, job.longest_row)
    [row] = prepare_data(job, counter).rows.decoded()
    counter.require_readable_calls()
    sequences = ConversationEncoder(folder, job, None).encode(Row.model_validate(row))
    measured = [lesson.text for lesson in counter.lessons(row["messages"], [TOOL])]
    assert measured == [tokenizer.decode(sequence.tokens) for sequence in sequences], "the launch saw another text"
    turns = []
    for sequence in sequences:
        position = 0
        for is_learned, run in itertools.groupby(sequence.mask):
            end = position + len(list(run))
            if is_learned:
                turns.append(tuple(map(tokenizer.decode, (sequence.tokens[:position], sequence.tokens[position:end]))))
            position = end
    return turns


def check_turns(turns, tokenizer, stops, options):
    assert len(turns) == 3, f"{len(turns)} turns are learned"
    for number, (prompt, turn) in zip((1, 3, 5), turns, strict=True):
        message = CHAT[number]
        assert message["content"] in turn, f"no content in {turn!r}"
        assert message.get("reasoning_content", "") in turn, f"no reasoning in {turn!r}"
        assert turn.endswith(stops), f"no stop token ends {turn!r}"
        assert sum(map(turn.count, stops)) == 1, f"a sampler would stop within {turn!r}"
        assert all(each["content"] in prompt for each in CHAT[:number]), f"a message is missing from {prompt!r}"

    # Where transformers alone gives a turn that goes on from its prompt, it must be that turn.
    def render(messages, **more):
        return tokenizer.apply_chat_template(messages, tools=[TOOL], tokenize=False, **options, **more)

    try:
        asked = render(CHAT[:1], add_generation_prompt=True)
        answered = render([for_template(message) for message in CHAT[:2]])
    except Exception:
        return
    if answered.startswith(asked) and all(part in answered[len(asked) :] for part in ("I must look.", "Lima, Peru")):
        assert turns[0][0] == asked, "the prompt is not the template's"
        assert answered.startswith("".join(turns[0])) or "".join(turns[0]).startswith(answered), "another turn"


async def play(folder, turns, options):
    """An episode in which the model says what SFT taught it. Returns its prompts, and what the environment got."""
    (folder / "weather.py").write_text(ENVIRONMENT)
    settings = {"environment": f"{folder}/weather.py:Weather", "prompts": {"template_options": options}}
    rollout = {"max_prompt_tokens": 9000, "max_new_tokens": 9000}
    prompts = []
    async with scripted(folder, None, context=18_000, rollout=rollout, **settings) as engine:

        async def complete(prompt, **_):
            prompts.append(engine.tokenizer.decode(prompt))
            tokens = engine.tokenizer.encode(turns[len(prompts) - 1][1])
            return [Completion(tokens, [-1.0] * len(tokens), "", "stop")]

        engine.complete = complete
        group = await engine.group({"messages": [], "extra_info": {"log": str(folder / "log.jsonl")}})
    assert not group.dropped, group.dropped
    return prompts, [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def check_episode(turns, prompts, heard):
    for (learned_after, _), prompt in zip(turns, prompts, strict=True):
        assert "".join(prompt.split()) == "".join(learned_after.split()), (
            f"{prompt!r} is sampled, {learned_after!r} taught"
        )
    said = [(message["reasoning"], message["content"].strip()) for message in heard]
    assert said == [("I must look.", ""), ("Maybe 41.", "It is mild."), (None, "Any time.")], said
    calls = [[(call["name"], call["arguments"]) for call in message["tool_calls"]] for message in heard]
    assert calls == [[("weather", ARGUMENTS)], [], []], calls


def try_template(folder, template):
    """The options that a refusal asked for, if any. Raises BadInput for another refusal, and fails if it is wrong."""
    tokenizer, stops = save_model(folder, template)
    options = {}
    try:
        turns = learned_turns(folder, tokenizer, options)
    except BadInput as refusal:
        advised = re.search(r"template_options: \{(\w+): true\}", str(refusal))
        if not advised:
            raise
        options = {advised[1]: True}
        turns = learned_turns(folder, tokenizer, options)
    check_turns(turns, tokenizer, stops, options)
    check_episode(turns, *asyncio.run(play(folder, turns, options)))
    return options


def sweep(files):
    """Each template's name, with its verdict and the details."""
    for file in files:
        with tempfile.TemporaryDirectory() as folder:
            try:
                options = try_template(Path(folder), file.read_text())
                yield file.stem, "right with an option" if options else "right", str(options or "")
            except BadInput as refusal:
                yield file.stem, "refused", str(refusal).removeprefix(folder)
            except AssertionError as fault:
                yield file.stem, "wrong", str(fault)


def published(folder, pattern="*"):
    """Without TRL's own variants for training."""
    return [file for file in sorted(Path(folder).glob(f"{pattern}.jinja")) if not file.stem.endswith("_training")]


if __name__ == "__main__":
    verdicts = Counter()
    for name, verdict, details in sweep(published(*sys.argv[1:])):
        verdicts[verdict] += 1
        print(name, verdict, details, sep="\t", flush=True)
    print(dict(verdicts))
