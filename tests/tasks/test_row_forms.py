"""The forms in which rows are published, from every kind of file."""

import csv
import datetime
import gzip
import json
import subprocess
import sys

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.runs import a_job
from yeto.errors import BadInput
from yeto.tasks.data import files
from yeto.tasks.data.preprocess import prepare_data

SFT = {"algorithm": {"name": "sft"}, "reward": None}
KINDS = ["jsonl", "json", "parquet", "csv", "xlsx"]


def write(folder, rows, kind="jsonl"):
    path = folder / f"rows.{kind}"
    columns = list(dict.fromkeys(name for row in rows for name in row))
    table = [[json.dumps(v) if isinstance(v, list | dict) else v for v in map(row.get, columns)] for row in rows]
    if kind == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif kind == "json":
        path.write_text(json.dumps(rows, indent=1))
    elif kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({name: [row.get(name) for row in rows] for name in columns}), path)
    elif kind == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([columns, *table])
    else:
        workbook = openpyxl.Workbook()
        for cells in [columns, *table]:
            workbook.active.append(cells)
        workbook.save(path)
    return path


def prepared(path, **job):
    return prepare_data(a_job(data=str(path), **job), None)


def rows_of(path, **job):
    return list(prepared(path, **job).rows.decoded())


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*arguments, **more):
    calls = [
        {"id": f"call_{number}", "type": "function", "function": {"name": "weather", "arguments": json.dumps(each)}}
        for number, each in enumerate(arguments)
    ]
    return say("assistant", "", tool_calls=calls, **more)


ASK, ANSWER = say("user", "Sort."), say("assistant", "2, 5")
LIMA, OSLO = {"city": "Lima"}, {"city": "Oslo"}
CALL_TEXT = json.dumps({"name": "weather", "arguments": LIMA})
ROUND = [ASK, calling(LIMA), say("tool", "19 C"), ANSWER]
FORMS = {
    "alpaca": ({"instruction": "Sort.", "input": "5, 2", "output": "2, 5"}, [say("user", "Sort.\n5, 2"), ANSWER]),
    "alpaca, whole": (
        {"instruction": "Sort.", "input": "", "output": "2, 5", "system": "Be brief.", "history": [["Hi", "Hello"]]},
        [say("system", "Be brief."), say("user", "Hi"), say("assistant", "Hello"), ASK, ANSWER],
    ),
    "alpaca beside a formatted prompt": (
        {"instruction": "Sort.", "output": "2, 5", "prompt": "### 2, 5"},
        [ASK, ANSWER],
    ),
    "dolly": ({"instruction": "Sort.", "context": "5, 2", "response": "2, 5"}, [say("user", "Sort.\n5, 2"), ANSWER]),
    "ms-swift's query": ({"query": "Sort.", "response": "2, 5", "history": []}, [ASK, ANSWER]),
    "ms-swift's pairs": ({"conversation": [{"human": "Sort.", "assistant": "2, 5"}]}, [ASK, ANSWER]),
    "ms-swift's calls": (
        {
            "messages": [
                ASK,
                say("tool_call", CALL_TEXT),
                say("tool_call", CALL_TEXT.replace("Lima", "Oslo")),
                say("tool_response", "19 C"),
                ANSWER,
            ]
        },
        [ASK, calling(LIMA, OSLO), *ROUND[2:]],
    ),
    "sharegpt": (
        {
            "conversations": [
                {"from": "human", "value": "Sort."},
                {"from": "function_call", "value": f"<think>Look.</think>{CALL_TEXT}"},
                {"from": "observation", "value": "19 C"},
                {"from": "gpt", "value": "2, 5"},
            ]
        },
        [ASK, calling(LIMA, reasoning_content="Look."), *ROUND[2:]],
    ),
    "openai's function_call": (
        {
            "messages": [
                ASK,
                say("assistant", None, function_call={"name": "weather", "arguments": json.dumps(LIMA)}),
                say("function", "19 C"),
                ANSWER,
            ]
        },
        ROUND,
    ),
    "weights, and roles as typed": (
        {
            "messages": [
                say(" USER", "Sort."),
                say("assistant", "5", weight=0),
                say("user.", "Sort."),
                say("Assistant", "2, 5"),
            ]
        },
        [ASK, say("assistant", "5", weight=0), ASK, ANSWER],
    ),
    "a last turn that is not learned": ({"messages": [ASK, ANSWER, ASK, ANSWER | {"loss": False}]}, [ASK, ANSWER]),
    "reasoning": (
        {"messages": [ASK, ANSWER | {"reasoning": "Easy."}]},
        [ASK, ANSWER | {"reasoning_content": "Easy."}],
    ),
    "a truth beside a conversation": ({"messages": [ASK, ANSWER], "answer": "7"}, [ASK, ANSWER]),
    "trl's texts": ({"prompt": "Sort.", "completion": "2, 5"}, [ASK, ANSWER]),
    "trl's messages": (
        {"prompt": [ASK, say("assistant", "5"), ASK], "completion": [ANSWER]},
        [ASK, say("assistant", "5", weight=0), ASK, ANSWER],
    ),
    "a prefilled answer": (
        {"prompt": [ASK, say("assistant", "2")], "answer": ", 5"},
        [ASK, ANSWER | {"prefilled": "2"}],
    ),
    "other keys for the content": (
        {"conversations": [{"from": "human", "text": "Sort."}, {"from": "gpt", "content": "2, 5"}]},
        [ASK, ANSWER],
    ),
    "axolotl's and torchtune's parts": (
        {
            "messages": [
                say("user", [{"type": "text", "value": "Sort."}]),
                say("assistant", [{"type": "text", "content": "2, 5"}]),
            ]
        },
        [ASK, ANSWER],
    ),
    "other keys for a turn that is not learned": (
        {"messages": [ASK, ANSWER | {"masked": True}, ASK, ANSWER | {"loss_mask": 0}, ASK, ANSWER | {"masked": False}]},
        [ASK, ANSWER | {"weight": 0}, ASK, ANSWER | {"weight": 0}, ASK, ANSWER],
    ),
    "langchain's calls": (
        {"messages": [ASK, say("ai", "", tool_calls=[{"name": "weather", "args": LIMA}]), *ROUND[2:]]},
        ROUND,
    ),
    "hermes' results": (
        {"messages": [ASK, calling(LIMA, OSLO), say("tool", "<tool_response>\n19 C\n</tool_response>\n" * 2), ANSWER]},
        [ASK, calling(LIMA, OSLO), ROUND[2], ROUND[2], ANSWER],
    ),
    "an empty cell as the system message": ({"messages": [say("system", None), ASK, ANSWER]}, [ASK, ANSWER]),
    "an answer that repeats its prompt": ({"prompt": "Sort.", "completion": [ASK, ANSWER]}, [ASK, ANSWER]),
    "an answer in JSON": (
        {"prompt": "Sort.", "answer": {"ok": True, "age": None}},
        [ASK, say("assistant", '{"ok": true, "age": null}')],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_published_form_is_read_whole_from_every_kind_of_file(tmp_path, form):
    row, messages = FORMS[form]
    read = {kind: rows_of(write(tmp_path, [row], kind), **SFT)[0]["messages"] for kind in KINDS}
    assert read == dict.fromkeys(KINDS, messages)


@pytest.mark.parametrize("form", ["alpaca", "alpaca, whole", "sharegpt", "ms-swift's query", "trl's texts"])
def test_rl_takes_the_same_forms_with_the_last_answer_as_the_truth(tmp_path, form):
    row, messages = FORMS[form]
    [read] = rows_of(write(tmp_path, [row]), reward="reward.py:score")
    assert (read["messages"], read["ground_truth"]) == (messages[:-1], "2, 5")


def test_a_row_means_the_same_in_parquet_as_in_json_lines(tmp_path):
    def row(name, key, kind, value):
        tool = {"name": name, "parameters": {"properties": {key: {"type": kind}}}}
        turn = say("assistant", "", tool_calls=[{"function": {"name": name, "arguments": {key: value}}}])
        return {"functions": [tool], "messages": [ASK, turn]}

    rows = [
        row("weather", "city", "string", "Lima"),
        row("square", "n", "integer", 12),
        row("half", "n", "number", 0.5),
    ]
    from_lines = rows_of(write(tmp_path, rows), **SFT)
    assert rows_of(write(tmp_path, rows, "parquet"), **SFT) == from_lines
    assert from_lines[0]["extra_info"]["tools"] == [{"type": "function", "function": rows[0]["functions"][0]}]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [say("narrator", "Once"), ANSWER]}, "the role 'narrator'"),
        ({"messages": [ASK, ANSWER | {"weight": 0.5}]}, "`weight`: 0.5"),
        ({"messages": [ASK, ANSWER | {"train_detail": [{"train": False}]}]}, "`train_detail`"),
        ({"messages": [ASK, say("assistant", " ")]}, "no content"),
        ({"messages": [ASK, say("tool_call", "weather(Lima)")]}, "a tool call must have"),
        ({"messages": [ASK, ANSWER | {"tool_calls": [{"name": "weather", "kwargs": LIMA}]}]}, "a tool call must have"),
        ({"messages": [ASK, ANSWER], "videos": ["a.mp4"]}, "`videos`"),
        ({"prompt": "Sort.", "completion": "5, 2", "label": False}, "marks its answer as a bad one"),
        ({"prompt": "Sort.", "answer": float("nan"), "solution": "Think."}, "`answer` is empty"),
        ({"instruction": "Sort.", "history": [["Hi", "Hello"]]}, "has no turn of the assistant's"),
    ],
    ids=range(10),
)
def test_a_row_that_would_teach_the_wrong_thing_is_refused_by_name(tmp_path, row, cause):
    with pytest.raises(BadInput, match=f"rows.jsonl:1: .*{cause}"):
        prepared(write(tmp_path, [row]), **SFT)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": [say("user", " ")]}, "an empty prompt"),
        ({"prompt": "<video>", "videos": ["a.mp4"]}, "`videos`"),
    ],
    ids=["empty", "video"],
)
def test_an_rl_prompt_that_the_model_could_not_answer_is_refused(tmp_path, row, cause):
    with pytest.raises(BadInput, match=f"rows.jsonl:1: has {cause}"):
        prepared(write(tmp_path, [row | {"answer": "7"}]))


@pytest.mark.parametrize(
    ("row", "job", "warning"),
    [
        ({"messages": [ASK | {"name": "Li"}, ANSWER]}, SFT, "the key 'name'"),
        ({"messages": [ASK, ANSWER | {"thought": "Easy."}]}, SFT, "the key 'thought'"),
        ({"messages": [ASK, ANSWER, ASK]}, SFT, "those messages are left out"),
        ({"prompt": [ASK | {"context": "5, 2"}], "answer": "7"}, {}, "the key 'context'"),
        ({"question": "Add.", "input": "5, 2", "answer": "7"}, {}, "does not see the column `input`"),
        ({"prompt": [ASK], "tools": [{"name": "sort"}], "answer": "7"}, {}, "does not see the column `tools`"),
    ],
    ids=range(6),
)
def test_what_reaches_no_token_is_named(tmp_path, row, job, warning):
    [given] = prepared(write(tmp_path, [row]), **job).warnings
    assert warning in given


def test_a_few_empty_answers_and_unread_columns_are_named(tmp_path):
    nan = float("nan")
    rows = [{"system": nan, "prompt": f"{n}?", "answer": nan if n == 4 else "Yes", "topic": "x"} for n in range(20)]
    data = prepared(write(tmp_path, rows), **SFT)
    assert {len(row["messages"]) for row in data.rows.decoded()} == {2}
    assert (data.rows.dataset.rows, data.left_out) == (19, {"unusable": 1})
    assert "rows.jsonl:5: its `answer` is empty" in data.warnings[0]
    assert "does not read the columns topic" in data.warnings[1]


@pytest.mark.parametrize("job", [SFT, {}, {"reward": "reward.py:score"}], ids=["sft", "built-in", "own"])
@pytest.mark.parametrize(
    ("cell", "kind", "cause"),
    [
        (datetime.datetime(2026, 1, 2), "xlsx", "date or time"),
        (datetime.time(3, 30), "xlsx", "date or time"),
        (0.25, "xlsx", "percentage"),
        ("2-Jan", "csv", "date or time"),
        ("#VALUE!", "csv", "spreadsheet's error"),
    ],
    ids=range(5),
)
def test_a_cell_that_a_spreadsheet_converted_is_refused(tmp_path, job, cell, kind, cause):
    path = write(tmp_path, [{"prompt": "Half?", "answer": cell}], kind)
    if cause == "percentage":
        workbook = openpyxl.load_workbook(path)
        workbook.active["B2"].number_format = "0%"
        workbook.save(path)
    with pytest.raises(BadInput, match=f"2: `answer` .*{cause}"):
        prepared(path, **job)


@pytest.mark.parametrize("kind", ["json", "parquet"])
def test_a_row_past_the_limit_is_refused_in_any_kind_of_file(tmp_path, kind):
    rows = [{"prompt": "a", "answer": "1"}, {"prompt": "a" * (files.MAX_ROW_CHARACTERS + 1), "answer": "1"}]
    with pytest.raises(BadInput, match="row 2: is longer than the limit"):
        prepared(write(tmp_path, rows, kind))


@pytest.mark.long
@pytest.mark.parametrize("name", ["repeated.parquet", "endless.json.gz"])
def test_a_small_file_that_unpacks_to_gigabytes_is_refused_within_4_gb(tmp_path, name):
    if name.endswith("parquet"):
        prompts = pyarrow.DictionaryArray.from_arrays([0] * 2000, ["a" * 40_000_000])
        table = pyarrow.table({"prompt": prompts, "answer": ["1"] * 2000})
        pyarrow.parquet.write_table(
            table, tmp_path / name, compression="zstd", store_schema=False, dictionary_pagesize_limit=1 << 30
        )
    else:
        (tmp_path / name).write_bytes(gzip.compress(b'[{"prompt": "') + gzip.compress(b"a" * 50_000_000) * 100)
    program = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (4_000_000_000,) * 2)\n"
        "from yeto.config.job import Job; from yeto.tasks.data.preprocess import prepare_data\n"
        "prepare_data(Job(model='m', data=sys.argv[1], reward='exact_number'), None)"
    )
    done = subprocess.run([sys.executable, "-c", program, tmp_path / name], capture_output=True, text=True)
    assert f"{name}: row 1: is longer than the limit" in done.stderr


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.fixed_dictionaries({"a": VALUES}), max_size=4), st.integers(1, 9), st.sampled_from([None, 2]))
def test_a_json_list_reads_the_same_wherever_it_is_cut(tmp_path, monkeypatch, rows, window, indent):
    monkeypatch.setattr(files, "_WINDOW_CHARACTERS", window)
    (tmp_path / "rows.json").write_text(json.dumps(rows, indent=indent))
    assert [record for _, record in files.read_records(tmp_path / "rows.json")] == rows


@pytest.mark.parametrize("text", ['[{"a": 1},\n{"a": 2}\n{"a": 3}]', '[{"a": 1},\n\n]', '[{"a": 1}]\n\n[]', "[\n\n{"])
def test_a_broken_json_list_is_refused_with_its_line(tmp_path, text):
    (tmp_path / "rows.json").write_text(text)
    with pytest.raises(BadInput, match=r"rows\.json:3: is not valid JSON"):
        list(files.read_records(tmp_path / "rows.json"))
