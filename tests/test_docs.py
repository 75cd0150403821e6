"""The docs and the specs against the code."""

import re
import shlex

import pytest
import typer
from packaging.requirements import Requirement

from tools.runs import ROOT
from tools.write_reference import with_current_tables
from yeto.cli.main import app
from yeto.pool.deploy.wheels import NODE_REQUIREMENTS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_tables_links_and_commands_are_current(page):
    text = page.read_text()
    assert with_current_tables(text) == text, "run `python -m tools.write_reference`"
    assert [link for link in re.findall(r"\]\(([\w./-]+)[#)]", text) if not (page.parent / link).exists()] == []
    for line in re.findall(r"(?m)^(?:\.venv/bin/)?yeto ((?:rl|quant|nodes|store) .*)$", text.replace("\\\n", "")):
        group, name, *arguments = shlex.split(line, comments=True)
        typer.main.get_command(app).commands[group].commands[name].make_context(name, arguments)


def test_each_scenario_names_a_test_that_exists():
    tests = {
        name for file in ROOT.glob("tests/**/test_*.py") for name in re.findall(r"def (test_\w+)", file.read_text())
    }
    scenarios = [
        each for spec in ROOT.glob("openspec/specs/*/spec.md") for each in spec.read_text().split("#### Scenario")[1:]
    ]
    assert scenarios and {re.search(r"\*\*TEST\*\* `(\w+)`", each)[1] for each in scenarios} <= tests


def test_nodes_are_asked_for_the_versions_that_the_package_declares():
    declared = {Requirement(text) for text in re.findall(r'"([\w-]+>=[\d.]+)"', (ROOT / "pyproject.toml").read_text())}
    assert set(map(Requirement, NODE_REQUIREMENTS)) <= declared


def test_the_ascend_extra_has_nothing_that_pins_another_torch():
    [extra] = re.findall(r"(?m)^ascend = .*", (ROOT / "pyproject.toml").read_text())
    assert "torch-npu" in extra and "vllm" not in extra
