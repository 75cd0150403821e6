"""Data as spreadsheets, pandas and verl write it."""

import csv
import gzip
import io
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from tests.support.runs import a_job, open_run
from yeto.errors import BadInput
from yeto.exchange.prompts import read_image
from yeto.tasks.data.preprocess import COPIES, prepare_data

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What's 1+1?\nSay."}]
OWN_REWARD = "reward.py:score"


def prepare(tmp_path, name, content, **job):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return prepare_data(a_job(data=str(tmp_path / name), **job), None)


def rows_of(*arguments, **job):
    return list(prepare(*arguments, **job).rows.decoded())


def as_csv(*rows):
    csv.writer(buffer := io.StringIO()).writerows(rows)
    return buffer.getvalue()


def as_workbook(*rows):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("Sums")
    for row in rows:
        sheet.append(row)
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()


def as_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


ROW = {"prompt": "\u4e00\u52a0\u4e00", "answer": "2"}
FILES = {
    "rows.jsonl.gz": gzip.compress(as_lines(ROW).encode()),
    "rows.CSV.GZ": gzip.compress(as_csv(ROW, ROW.values()).encode("utf-16")),
    "wrapped.json": json.dumps({"version": 1, "data": [ROW]}, indent=1),
    "pandas.json": json.dumps({name: {"0": value} for name, value in ROW.items()}),
    "single.json": json.dumps(ROW, indent=1),
    "title.csv": "Export,,\nQuestion,Set 3,\n\n" + as_csv(ROW, ROW.values(), ["Total", 2]),
    "rows.xlsx": as_workbook(["Question", "Set 3"], [], [None, "Prompt", "Answer"], [None, *ROW.values()], []),
}


@pytest.mark.parametrize("name", FILES)
def test_more_files_as_people_save_them(tmp_path, name):
    [row] = rows_of(tmp_path, name, FILES[name])
    assert (row["messages"][0]["content"], row["ground_truth"]) == tuple(ROW.values())
    assert row["data_source"] == name.partition(".")[0]


def test_gbk_is_read_by_the_key_that_its_refusal_names(tmp_path):
    content = as_csv(ROW, ["a", 1], ROW.values()).encode("gbk")
    with pytest.raises(BadInput, match=r"rows.csv:3: .*`prompts: \{encoding: gbk\}`"):
        prepare(tmp_path, "rows.csv", content)
    assert (
        rows_of(tmp_path, "rows.csv", content, prompts={"encoding": "GBK"})[1]["messages"][0]["content"]
        == ROW["prompt"]
    )
    with pytest.raises(ValueError, match="not an encoding"):
        a_job(prompts={"encoding": "base64"})


@pytest.mark.parametrize("cell", [json.dumps(MESSAGES), repr(MESSAGES), repr(MESSAGES).replace("}, {", "}\n {")])
def test_messages_saved_as_text_are_messages(tmp_path, cell):
    content = as_csv(["prompt", "reward_model"], [cell, {"ground_truth": "2"}])
    [row] = rows_of(tmp_path, "rows.csv", content)
    assert (row["messages"], row["ground_truth"]) == (MESSAGES, "2")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.csv", "prompt,answer,Answer\na,2,checked\n", "rows.csv:2: has two columns that read as `answer`"),
        ("rows.csv", "prompt,answer,answer\na,2,3\n", "rows.csv:1: has two columns named `answer`"),
        ("rows.tsv", 'prompt\tanswer\n"A dozen?\t12\nA 12"\t12\n', 'rows.tsv:2: a `"` opens a cell'),
        ("rows.jsonl.gz", gzip.compress(as_lines(ROW).encode())[:-9], "cannot be read"),
        ("rows.jsonl.gz", b"plain", "cannot be read"),
        ("rows.xlsx", b"PK", "not a valid Excel workbook"),
        ("rows.xlsx", as_workbook(["a", "b"]), "no sheet has a header"),
        ("rows.xlsx", as_workbook(["prompt", "answer"], ["a", "#DIV/0!"]), "Sums, row 2: .* is a spreadsheet's error"),
        ("rows.jsonl", as_lines({"prompt": '[{"role": "user", "content": }]', "answer": 1}), "looks like a list"),
        (
            "rows.jsonl",
            as_lines({"prompt": [{"role": "user", "content": [{"type": "audio"}]}], "answer": 1}),
            "the part",
        ),
    ],
    ids=range(10),
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, content, message):
    with pytest.raises(BadInput, match=message):
        prepare(tmp_path, name, content)


def test_every_truth_that_a_built_in_reward_would_misread_is_named(tmp_path):
    truths = ["1", "3,5", "1/2", "1.000,5", "(7)", "none", float("inf"), ["3", "4"], "1,000", "so 12 cm^2", 1e-7]
    content = as_lines(*({"prompt": "a", "answer": truth} for truth in truths))
    with pytest.raises(BadInput) as refusal:
        prepare(tmp_path, "rows.jsonl", content)
    assert [line.split(":")[1] for line in str(refusal.value).splitlines()[:-1]] == ["2", "4", "5", "6", "7", "8"]
    assert len(rows_of(tmp_path, "rows.jsonl", content, reward=OWN_REWARD)) == len(truths)


def test_other_columns_reach_the_reward_and_a_system_column_the_model(tmp_path):
    row = {"System": "In French.", "prompt": "Solve it.", "question": "1+1?", "answer": 2, "Tests": ["x"], "level": 2}
    data = prepare(tmp_path, "rows.jsonl", as_lines(row | {"extra_info": {"level": 3}}), prompts={"system": "Unused."})
    [read] = data.rows.decoded()
    assert [message["content"] for message in read["messages"]] == ["In French.", "Solve it."]
    assert read["extra_info"] == {"question": "1+1?", "Tests": ["x"], "level": 3}
    assert "rows.jsonl:1: `prompt` is the prompt, and the model does not see `question`" in data.warnings[0]


def test_a_cells_first_indent_stays(tmp_path):
    [row] = rows_of(tmp_path, "rows.csv", 'prompt,answer\n"    x = 1\n    y = 2\n","  3 "\n')
    assert (row["messages"][0]["content"], row["ground_truth"]) == ("    x = 1\n    y = 2", "3")


def test_verls_parts_and_a_row_without_a_truth(tmp_path):
    prompt = [{"role": "user", "content": [{"type": "text", "text": "What is 3 + 4?"}]}]
    content = as_lines({"prompt": prompt, "reward_model": {"ground_truth": None}})
    [row] = rows_of(tmp_path, "rows.jsonl", content, reward=OWN_REWARD)
    assert (row["messages"][0]["content"], row["ground_truth"]) == ("What is 3 + 4?", None)
    with pytest.raises(BadInput, match="has no `answer`"):
        prepare(tmp_path, "rows.jsonl", content)


def test_an_image_keeps_its_rows_limit_of_pixels(tmp_path):
    Image.new("RGB", (1024, 1024)).save(buffer := io.BytesIO(), "PNG")
    row = {"prompt": "a", "answer": "1", "images": [{"bytes": buffer.getvalue(), "max_pixels": 65536}]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rows.parquet")
    data = prepare_data(a_job(data=f"{tmp_path}/rows.parquet"), None)
    data.images.upload(run := open_run(tmp_path / "store", "r"))
    [digest] = next(data.rows.decoded())["images"]
    assert Image.open(io.BytesIO(read_image(run, digest))).size == (256, 256)


COPIED = [{"prompt": f"{number} + 0", "answer": number, "level": 1} for number in range(50)] * 4


def test_no_copy_of_a_held_out_prompt_is_trained_on(tmp_path):
    data = prepare(tmp_path, "rows.jsonl", as_lines(*COPIED), validation={"hold_out": 10})
    trained, held = ([row["ground_truth"] for row in rows.decoded()] for rows in (data.rows, data.held_out))
    assert len(held) == 10
    assert set(trained) == set(range(50)) - set(held)
    assert data.left_out == {COPIES: 190 - len(trained)}


def held_out_prompts(data):
    return {row["messages"][0]["content"] for row in data.held_out.decoded()}


def test_the_held_out_prompts_depend_on_neither_the_seed_nor_the_other_rows(tmp_path):
    held = held_out_prompts(prepare(tmp_path, "rows.jsonl", as_lines(*COPIED), validation={"hold_out": 10}))
    fewer = [row for row in reversed(COPIED[:50]) if row["prompt"] in held or row["answer"] % 2]
    again = prepare(tmp_path, "other.jsonl", as_lines(*fewer), validation={"hold_out": 10}, seed=7)
    assert len(held) == 10
    assert held_out_prompts(again) == held


def test_a_prompt_of_validation_data_leaves_the_training_rows(tmp_path):
    (tmp_path / "held.jsonl").write_text(as_lines({"prompt": " 3  + 0", "answer": 3}))
    data = prepare(tmp_path, "rows.jsonl", as_lines(*COPIED), validation={"data": f"{tmp_path}/held.jsonl"})
    assert {row["ground_truth"] for row in data.rows.decoded()} == set(range(50)) - {3}
    assert data.left_out == {COPIES: 4}
    with pytest.raises(BadInput, match=r"every prompt is in validation\.data too"):
        prepare(tmp_path, "rows.jsonl", as_lines(*COPIED), validation={"data": f"{tmp_path}/rows.jsonl"})


def test_no_other_solution_of_a_held_out_problem_is_learned(tmp_path):
    rows = [{"prompt": f"Problem {number}", "answer": f"Way {way}"} for number in range(25) for way in range(4)]
    settings = {"algorithm": {"name": "sft"}, "reward": None, "validation": {"hold_out": 10}}
    data = prepare(tmp_path, "rows.jsonl", as_lines(*rows), **settings)
    assert held_out_prompts(data).isdisjoint(row["messages"][0]["content"] for row in data.rows.decoded())
    assert (data.rows.dataset.rows, data.held_out.dataset.rows, data.left_out) == (60, 10, {COPIES: 30})
