import json

import pyarrow
import pyarrow.parquet
import pytest

from yeto.errors import BadInput
from yeto.tasks.dataset import read_rows

PLAIN = [{"question": "\u4e00, two?", "answer": "007"}, {"question": "a\nb", "answer": "1,000"}]
LINES = "".join(json.dumps(row) + "\n" for row in PLAIN)
CSV = 'question,answer\n"\u4e00, two?",007\n"a\nb","1,000"\n'


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row.messages[0]["content"], row.ground_truth) for row in read_rows(tmp_path / name)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.jsonl", LINES),
        ("rows.JSONL", LINES.replace("\n", "\r\n \r\n").replace("question", "Prompt").encode("utf-8-sig")),
        ("rows.jsonl", LINES.encode("utf-16")),
        ("rows.json", json.dumps(PLAIN, indent=2)),
        ("rows.json", LINES),
        ("rows.csv", CSV),
        (
            "rows.csv",
            'My questions;;\r\n\r\nQuestion ; ANSWER;\r\n\u4e00, two?;007;\r\n;;\r\n"a\r\nb";1,000;\r\n'.encode(
                "utf-8-sig"
            ),
        ),
    ],
    ids=range(7),
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == [(row["question"], row["answer"]) for row in PLAIN]


def test_verls_schema(tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2+2?"}]
    row = {
        "prompt": messages,
        "data_source": "mine",
        "reward_model": {"style": "rule", "ground_truth": "4"},
        "extra_info": {"index": 7},
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rows.parquet")
    [found] = read_rows(tmp_path / "rows.parquet")
    assert found.model_dump() == {
        "messages": messages,
        "data_source": "mine",
        "ground_truth": "4",
        "extra_info": {"index": 7},
    }


def test_a_published_verl_file(shared):
    rows = list(read_rows(shared / "data/gsm8k-verl/test.parquet"))
    assert (len(rows), rows[0].ground_truth, rows[0].data_source) == (1319, "18", "data/gsm8k")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.jsonl", LINES + "\n{broken\n", r"rows.jsonl:4: is not valid JSON"),
        ("rows.jsonl", '{"text": "x", "label": 1}', r"rows.jsonl:1: has no `prompt`.*found are: text, label"),
        ("rows.jsonl", '{"prompt": "x"}', "has no `answer`"),
        ("rows.jsonl", '{"prompt": [{"role": "user"}], "answer": 1}', "list of messages"),
        ("rows.jsonl", '{"prompt": "\\ud800", "answer": 1}', "not valid text"),
        ("rows.jsonl", LINES.encode() + b'{"prompt": "\xe9"}', "rows.jsonl:3: is not UTF-8"),
        ("rows.jsonl", "[" * 200_000, "nested too deeply"),
        ("rows.jsonl", "x" * 2_000_000, "longer than the limit"),
        ("rows.jsonl", "\n\n", "has no rows"),
        ("rows.csv", CSV + "c,1,000\n", "rows.csv:5: has 3 cells"),
        ("rows.parquet", "text", "not a valid parquet"),
        ("rows.xlsx", "", "no known kind"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, name, content)
