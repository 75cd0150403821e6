"""The docs and the specs against the code."""

import re
import shlex

import pytest
import typer
from packaging.requirements import Requirement

from tools.runs import ROOT
from tools.write_reference import GENERATED_TABLE, with_current_tables
from yeto.cli.main import app
from yeto.pool.deploy.wheels import NODE_REQUIREMENTS

USERS_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*USERS_PAGES, *sorted(ROOT.glob("docs/dev/*.md")), ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]
MOST_WORDS = 18_000
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(text, page):
    broken = []
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{path}#{anchor}")
    return broken


@each_page
def test_a_pages_generated_tables_are_current(page):
    text = page.read_text()
    assert with_current_tables(text) == text, "run `python -m tools.write_reference`"


@each_page
def test_a_pages_links_lead_to_files_and_headings(page):
    assert broken_links(page.read_text(), page) == []


@each_page
def test_a_pages_commands_parse(page):
    text = page.read_text().replace("\\\n", "")
    for line in re.findall(r"(?m)^(?:\.venv/bin/)?yeto ((?:rl|quant|nodes|store) .*)$", text):
        group, name, *arguments = shlex.split(line, comments=True)
        typer.main.get_command(app).commands[group].commands[name].make_context(name, arguments)


def test_the_pages_that_the_code_names_exist():
    files = [*ROOT.glob("yeto/**/*.py"), *ROOT.glob("examples/*/*.yaml"), *ROOT.glob("inventories/*.yaml")]
    named = {link for file in files for link in re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text())}
    assert broken_links(" ".join(f"[]({link})" for link in named), ROOT / "README.md") == []


def test_the_readme_leads_to_every_users_page_and_first_to_the_walk():
    links = re.findall(r"\]\(([\w./-]+)", (ROOT / "README.md").read_text())
    assert links[0] == "docs/walk.md"
    assert {ROOT / link for link in links} >= set(ROOT.glob("docs/*.md"))


def written_words(page):
    """Count as `wc -w` does, with code and the bars of tables, but without the generated tables."""
    before_the_sweep = page.read_text().partition("<!-- sweep -->")[0]
    return len(GENERATED_TABLE.sub("", before_the_sweep).split())


def test_the_users_pages_stay_within_their_limit():
    words = {page.name: written_words(page) for page in USERS_PAGES}
    assert sum(words.values()) <= MOST_WORDS, words


def test_each_scenario_names_a_test_that_exists():
    tests = {
        name for file in ROOT.glob("tests/**/test_*.py") for name in re.findall(r"def (test_\w+)", file.read_text())
    }
    scenarios = [
        each for spec in ROOT.glob("openspec/specs/*/spec.md") for each in spec.read_text().split("#### Scenario")[1:]
    ]
    assert scenarios
    assert {re.search(r"\*\*TEST\*\* `(\w+)`", each)[1] for each in scenarios} - tests == set()


def test_nodes_are_asked_for_the_versions_that_the_package_declares():
    declared = {Requirement(text) for text in re.findall(r'"([\w-]+>=[\d.]+)"', (ROOT / "pyproject.toml").read_text())}
    assert set(map(Requirement, NODE_REQUIREMENTS)) <= declared


def test_the_ascend_extra_has_nothing_that_pins_another_torch():
    [extra] = re.findall(r"(?m)^ascend = .*", (ROOT / "pyproject.toml").read_text())
    assert "torch-npu" in extra
    assert "vllm" not in extra
