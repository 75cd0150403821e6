"""Whatever a released yeto offered to programs is still offered."""

import json
from pathlib import Path

import pytest

from tools import interfaces, stored_run

SNAPSHOTS = {file.stem: json.loads(file.read_text()) for file in Path(__file__).parent.glob("interfaces-*.json")}


@pytest.fixture(params=sorted(SNAPSHOTS))
def released(request):
    return SNAPSHOTS[request.param]


def missing(before, now):
    return [(key, item) for key, items in before.items() for item in items if item not in now.get(key, ())]


def test_every_released_command_and_flag_exists(released):
    now = interfaces.command_options()
    assert set(released["commands"]) <= set(now)
    assert missing(released["commands"], now) == []


def test_every_released_config_key_and_choice_exists(released):
    assert missing(released["config"], interfaces.config_keys()) == []


def test_every_released_record_keeps_its_fields(released):
    assert missing(released["stored"], interfaces.stored_fields()) == []


def test_every_released_json_field_is_printed(tmp_path):
    site = stored_run.unpack(tmp_path)
    # In order, since `quant compare` reads what `quant requant` wrote.
    commands = dict.fromkeys(command for released in SNAPSHOTS.values() for command in released["json"])
    now = {command: interfaces.printed_fields(command, site) for command in commands}
    assert [field for released in SNAPSHOTS.values() for field in missing(released["json"], now)] == []


def call_problem(old, new):
    """Why a call that fitted the parameters `old` may not fit `new`, or None."""

    def names(parameters):
        return [name.rstrip("=") for name in parameters if not name.startswith("*")]

    def positional(parameters):
        first_star = next((at for at, name in enumerate(parameters) if name.startswith("*")), len(parameters))
        return names(parameters[:first_star])

    def required(parameters):
        return {name for name in parameters if not name.endswith("=") and not name.startswith("*")}

    def catch_alls(parameters):
        return {name.count("*") for name in parameters if name.startswith("*") and name != "*"}

    if positional(new)[: len(positional(old))] != positional(old):
        return "its positional parameters differ"
    if not set(names(old)) <= set(names(new)) or not catch_alls(old) <= catch_alls(new):
        return "it lost a parameter"
    if not required(new) <= required(old):
        return "it needs more arguments"
    return None


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        (["a", "b=", "c="], True),
        (["a=", "b=", "*", "c="], True),
        (["b=", "a="], False),
        (["a"], False),
        (["a", "b"], False),
        (["a", "*", "b="], False),
        (["a", "b=", "*", "c"], False),
    ],
)
def test_the_comparison_of_parameters_tells_a_break_from_an_addition(new, fits):
    assert (call_problem(["a", "b="], new) is None) == fits


def test_every_documented_python_name_imports_and_takes_its_old_arguments(released):
    now = interfaces.python_names()
    assert set(released["python"]) <= set(now)
    problems = {name: call_problem(old, now[name]) for name, old in released["python"].items() if old is not None}
    assert {name: problem for name, problem in problems.items() if problem} == {}
