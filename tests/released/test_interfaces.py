"""Whatever a released yeto offered to programs is still offered."""

import json
import pkgutil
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
    now = {name: interfaces.model_fields(pkgutil.resolve_name(name)) for name in released["stored"]}
    assert missing(released["stored"], now) == []


def test_every_released_json_field_is_printed(released, tmp_path):
    site = stored_run.unpack(tmp_path)
    now = {command: interfaces.printed_fields(command, site) for command in released["json"]}
    assert missing(released["json"], now) == []


def call_problem(old, new, renamed):
    """Why a call that fitted the parameters `old` may not fit `new`, or None."""
    old = [renamed.get(name.rstrip("="), name.rstrip("=")) + "=" * name.endswith("=") for name in old]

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
    assert (call_problem(["a", "b="], new, {}) is None) == fits


def name_problem(module, name, old_parameters):
    owner_name, _, member = name.rpartition(".")
    try:
        if owner_name and not old_parameters:
            exists = interfaces.has_member(pkgutil.resolve_name(f"{module}:{owner_name}"), member)
            return None if exists else "it is gone"
        value = pkgutil.resolve_name(f"{module}:{name}")
    except (ImportError, AttributeError):
        return "it is gone"
    if old_parameters is None:
        return None
    new_parameters = interfaces.parameters_of(value)
    if new_parameters is None:
        return "it cannot be called"
    problem = call_problem(old_parameters, new_parameters, getattr(value, "renamed_arguments", {}))
    return problem and f"{problem}: {old_parameters} became {new_parameters}"


def test_every_released_python_name_imports_and_takes_its_old_arguments(released):
    problems = {}
    for module, names in released["python"].items():
        pkgutil.resolve_name(f"{module}:")
        for name, parameters in names.items():
            if problem := name_problem(module, name, parameters):
                problems[f"{module}:{name}"] = problem
    assert not problems, "\n".join(f"{name}: {problem}" for name, problem in problems.items())
