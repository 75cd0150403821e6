"""Which of a conversation's tokens sft learns, under each kind of chat template."""

import itertools
import json

import pytest
import transformers
from PIL import Image

from tests.support.vision import OPTIONS, save_tiny_vlm
from yeto.config.job import Job
from yeto.errors import BadInput
from yeto.exchange.prompts import Row
from yeto.tasks.data.lengths import TokenCounter
from yeto.tasks.data.preprocess import prepare_data
from yeto.trainer.sources.conversation_encoder import ConversationEncoder

TURNS = [
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "1.", "reasoning_content": "Easy"},
    {"role": "user", "content": "Two?"},
    {"role": "assistant", "content": " 二 ", "reasoning_content": "Hard"},
]
EASY, HARD = "<think>\nEasy\n</think>\n\n", "<think>\nHard\n</think>\n\n"
CALLING = [
    TURNS[0],
    {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]},
    {"role": "tool", "content": "7"},
    TURNS[1],
]
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if loop.last and m.reasoning_content %}"
    "({{ m.reasoning_content }}){% endif %}{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As in GLM's, only the next role's token ends a turn. Here the tokenizer's own tokens stand for the roles.
UNCLOSED = (
    "{% set opens = {'user': '<repo_name>', 'tool': '<filename>', 'assistant': '<|im_start|>'} %}"
    "{{ tools | tojson if tools }}{% for m in messages %}{{ opens[m.role] }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>{% endif %}"
)


def model_with(smol, folder, template=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol)
    tokenizer.chat_template = template or tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    ends = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<repo_name>", "<filename>"])
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "eos_token_id": ends}))
    return tokenizer


def read(folder, *records):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    settings = {"data": str(folder / "rows.jsonl"), "algorithm": {"name": "sft"}, "prompts": {"image_options": OPTIONS}}
    job = Job(model=str(folder), **settings)
    data = prepare_data(job, TokenCounter(folder, {}, job.longest_row, in_parts="images" in records[0]))
    return job, [Row.model_validate(row) for row in data.rows.decoded()], data


def learned(tokenizer, sequence):
    runs = itertools.groupby(zip(sequence.tokens, sequence.mask, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for is_marked, run in runs if is_marked]


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (None, TURNS, [[f"{EASY}1.<|im_end|>", f"{HARD} 二 <|im_end|>"]]),
        (FORGETFUL, TURNS, [["(Easy)1.<|im_end|>"], ["(Hard) 二 <|im_end|>"]]),
        (UNCLOSED, TURNS, [[f"{EASY}1.<repo_name>", f"{HARD} 二 <repo_name>"]]),
        (UNCLOSED, CALLING, [['add{"a": 1}<filename>', f"{EASY}1.<repo_name>"]]),
    ],
)
def test_each_turn_is_learned_once_with_its_end(smol, tmp_path, template, messages, expected):
    tokenizer = model_with(smol, tmp_path, template)
    job, [row], data = read(tmp_path, {"messages": messages, "tools": '[{"name": "add"}]'})
    sequences = ConversationEncoder(tmp_path, job, None).encode(row)
    assert [learned(tokenizer, sequence) for sequence in sequences] == expected
    assert not data.warnings
    assert '{"name": "add"}' in tokenizer.decode(sequences[0].tokens)


def test_the_prompts_tokens_are_the_samplers_although_the_answer_begins_with_a_line_break(smol, tmp_path):
    tokenizer = model_with(smol, tmp_path)
    job, [row], _ = read(tmp_path, {"prompt": "One?", "answer": "\n\n1"})
    [sequence] = ConversationEncoder(tmp_path, job, None).encode(row)
    prompt = tokenizer.apply_chat_template(row.messages[:1], add_generation_prompt=True)["input_ids"]
    assert sequence.tokens[: sequence.mask.index(1)] == prompt
    assert learned(tokenizer, sequence) == ["\n\n1<|im_end|>"]


def test_rows_in_every_form_read_as_conversations(smol, tmp_path):
    model_with(smol, tmp_path)
    plain = [{"role": "user", "content": "One?"}, {"role": "assistant", "content": "1"}]
    _, rows, data = read(
        tmp_path,
        {"Messages": plain},
        {"messages": json.dumps([*plain, plain[0]])},
        {"prompt": "One?", "answer": 1},
        {"question": plain[:1], "answer": plain[1:]},
        {"prompt": "Long?", "answer": "word " * 800},
    )
    assert [row.messages for row in rows] == [plain] * 4
    assert data.left_out == {"longer than rollout.max_prompt_tokens plus max_new_tokens, 768": 1}
    [warning] = data.warnings
    assert "rows.jsonl:2: a conversation goes on after the last turn that is learned" in warning


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "One?"}, "rows.jsonl:1: has no turn of the assistant's"),
        ({"messages": CALLING}, "rows.jsonl:1: has `tool_calls`, and the model's chat template leaves them out"),
        ({"messages": TURNS, "tools": "add"}, "`tools` must be a list"),
    ],
)
def test_a_row_that_would_teach_nothing_is_refused(smol, tmp_path, record, cause):
    model_with(smol, tmp_path)
    with pytest.raises(BadInput, match=cause):
        read(tmp_path, record)


def test_images_become_the_processors_tokens_and_a_later_one_begins_a_sequence(tmp_path):
    tmp_path = save_tiny_vlm(tmp_path / "model")
    image = Image.new("RGB", (90, 60))
    image.save(tmp_path / "a.png")
    turns = [("user", "<image>One?"), ("assistant", "1"), ("user", "<image>Two?"), ("assistant", "2")]
    messages = [{"role": role, "content": content} for role, content in turns]
    job, [row], _ = read(tmp_path, {"messages": messages, "images": ["a.png", "a.png"]})

    first, second = ConversationEncoder(tmp_path, job, lambda _: (tmp_path / "a.png").read_bytes()).encode(row)

    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    assert (len(first.images), len(second.images)) == (1, 2)
    assert [learned(processor.tokenizer, each) for each in (first, second)] == [
        [" 1<end_of_utterance>"],
        [" 2<end_of_utterance>"],
    ]
    in_parts = [
        {"role": role, "content": [{"type": "image"}] * (role == "user") + [{"type": "text", "text": text[-4:]}]}
        for role, text in turns
    ]
    text = processor.apply_chat_template(in_parts).rstrip()
    assert processor(text=text, images=[[image, image]], **OPTIONS)["input_ids"][0] == second.tokens
