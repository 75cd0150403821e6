import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tools.runs import ROOT
from yeto.config.files.document import parse_yaml
from yeto.config.inventory import load_inventory
from yeto.config.nodes import slug
from yeto.errors import BadInput

CLEAN = """\
store: oss://runs/glm
defaults: {runtime: docker, image: "train:2.1", fabric: roce, env: {A: "1"}}
nodes:
  - {name: p0, ssh: root@p0.example, role: trainer, family: ppu, card: 810E, cards: 16, host_memory_gib: 2048}
  - {name: n0, ssh: "ops@n0.example:2222", role: sampler, family: npu, card: 910B3, cards: 8, host_memory_gib: 1536,
     env: {b: 007}}
"""
THIRD = "  - {name: x, ssh: x.example, family: ppu, card: 810E, cards: 4, host_memory_gib: 9, "


@pytest.fixture
def load(tmp_path):
    def read(content):
        (tmp_path / "nodes.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_inventory(tmp_path / "nodes.yaml")

    return read


def test_defaults_and_the_catalog_fill_in_the_rest(load):
    trainer, sampler = load(CLEAN).nodes
    assert (trainer.hbm_gib, trainer.fabric, sampler.image, sampler.env) == (
        96,
        "roce",
        "train:2.1",
        {"A": "1", "b": "007"},
    )


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        "---\n" + CLEAN.replace("\n  -", "\n\t\n\xa0\xa0-") + "---\n",
        CLEAN.replace("810E", "PPU-ZW810E").replace("910B3", "ascend 910b3").replace("16", '"16"'),
        CLEAN.replace("role: trainer", "Role: TRAINER")
        .replace("roce", "RoCE")
        .replace("nodes", "Nodes")
        .replace("npu", "NPU"),
        CLEAN.replace("- {name: p0", "- &first {name: p0").replace("{name: n0", "{<<: *first, name: n0"),
    ],
)
def test_ordinary_spellings_read_like_the_clean_file(load, content):
    assert load(content).nodes == load(CLEAN).nodes


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("family: ppu, ", "", ":4: nodes[0].family: node 'p0' has no `family`"),
        (", host_memory_gib: 2048", "", ":4: nodes[0].host_memory_gib"),
        ("910B3", "910B9", ":5: nodes[1].card: unknown card '910B9'"),
        ("910B3", "H200", ":5: nodes[1].card: 'H200' is of family cuda, not npu"),
        ("roce", "omni", ":2: defaults.fabric: 'omni' is not allowed"),
        ("docker", "lxc", ":2: defaults.runtime: 'lxc' is not allowed"),
        ('image: "train:2.1", ', "", ":4: nodes[0].image"),
        ("name: n0", "name: P0", ":5: nodes[1].name: the name 'P0' is repeated, first on line 4"),
        ("n0.example:2222", "P0.example:22", ":5: nodes[1].ssh: the target 'ops@P0.example:22' is repeated"),
        ("cards: 8", "cards: 8, Cards: 4", ":5: nodes[1].cards: repeated key"),
        ("env: {b", "evn: {b", ":6: nodes[1].evn: unknown key. Did you mean 'env'?"),
        ("role: sampler", "role: trainer", ":3: nodes: there is no sampler"),
        ("role: trainer", "role: sampler", ":3: nodes: there is no trainer"),
        ("root@p0.example", '"-oProxyCommand=x"', ":4: nodes[0].ssh"),
        ("oss://", "ftp://", ":1: store.url: 'ftp://runs/glm' must be file://"),
        ("2048", ".nan", ":4: nodes[0].host_memory_gib"),
        (
            "007}}\n",
            "007}}\n" + THIRD + "split: [{role: trainer, cards: [0, 1]}, {role: sampler, cards: [1, 2]}]}",
            ":7: nodes[2].split[1].cards: card 1 is given twice",
        ),
        ("007}}\n", "007}}\n" + THIRD + "split: [{role: sampler, cards: [4]}]}", "there is no card 4"),
        (
            "007}}\n",
            "007}}\n" + THIRD.replace("810E", "M890") + "role: trainer}",
            ":7: nodes[2].card: the island 'trainer' has two card types",
        ),
        ("cards: 16,", "cards: [16,", ":4: not valid YAML"),
    ],
)
def test_each_fault_is_named_with_its_line(load, old, new, expected):
    with pytest.raises(BadInput) as refusal:
        load(CLEAN.replace(old, new))
    assert expected in str(refusal.value)


def test_all_faults_come_at_once(load):
    with pytest.raises(BadInput) as refusal:
        load(
            CLEAN.replace("roce", "omni")
            .replace("810E", "Z9, colour: red")
            .replace("name: n0", "name: p0")
            .replace("cards: 8", "cards: many")
        )
    assert [line.split(":")[1] for line in str(refusal.value).splitlines()] == ["2", "4", "4", "5", "5"]


def test_an_inventory_can_declare_a_card(load):
    declared = "cards: [{name: 950X, family: npu, hbm_gib: 128, names: Ascend950XT}]\n"
    node = load(declared + CLEAN.replace("910B3", "ascend950xt")).nodes[1]
    assert (node.card, node.hbm_gib) == ("950X", 128)


def test_a_split_node_gives_each_island_its_own_cards(load):
    inventory = load(
        CLEAN
        + THIRD
        + "split: [{role: trainer, cards: [1, 0]}, {role: sampler, cards: 2}, {role: sampler, cards: [3]}]}"
    )
    found = {
        island.name: [(member.node.name, len(member.cards), member.slot) for member in island.members]
        for island in inventory.islands
    }
    assert found == {
        "trainer": [("p0", 16, 0), ("x", 2, 0)],
        "n0": [("n0", 8, 0)],
        "x-1": [("x", 1, 1)],
        "x-2": [("x", 1, 2)],
    }


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        ("a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60)), "100,000 values"),
        ("nodes: " + "[" * 500_000, "nest"),
        ("nodes: " + "[" * 20 + "]" * 20, "16 levels"),
        ("# " + "x" * 3_000_000, "2 MiB"),
        ("nodes: &a [*a]", "no anchor"),
        ("nodes: !!python/object/apply:os.getpid []", "not supported"),
        ("", "is empty"),
    ],
    ids=range(7),
)
def test_limits(load, content, limit):
    with pytest.raises(BadInput, match=limit):
        load(content)


@given(st.text("ab:- \n[]{},&*<!|\"'#?\x00\xe9", max_size=30))
def test_any_text_is_parsed_or_refused(text):
    with contextlib.suppress(BadInput):
        assert isinstance(parse_yaml(text, "f").root, dict | list | str | None)


@given(
    st.integers(0, len(CLEAN)),
    st.integers(0, 12),
    st.sampled_from(["", "~", "[]", "{}", "[[1]]", "-1", "x: y", "1e999", "\n"]),
)
def test_any_edit_gives_an_inventory_or_a_refusal(tmp_path_factory, at, cut, inserted):
    path = tmp_path_factory.getbasetemp() / "edited.yaml"
    path.write_text(CLEAN[:at] + inserted + CLEAN[at + cut :])
    try:
        assert load_inventory(path).trainer.members
    except BadInput as refusal:
        assert str(refusal).startswith(f"{path}:")


@given(st.text(min_size=1), st.text(min_size=1))
def test_slugs_are_safe_and_distinct(first, second):
    assert slug(first)[0].isalnum()
    assert "/" not in slug(first)
    assert slug(first).isascii()
    assert (slug(first) == slug(second)) == (first == second)


@pytest.mark.parametrize(
    "path", [path for path in ROOT.glob("inventories/*.yaml") if path.name != "job.yaml"], ids=lambda path: path.name
)
def test_the_examples_are_valid(path):
    assert load_inventory(path).samplers


def test_a_spare_trainer_with_fewer_cards_is_refused(load):
    with pytest.raises(BadInput, match=r"nodes\.yaml:7: nodes\[2\]\.cards: the spare 'x' has 4, .* trains on 16"):
        load(CLEAN + THIRD + "role: trainer, spare: true}\n")
    assert load(CLEAN + THIRD.replace("cards: 4", "cards: 16") + "role: trainer, spare: true}\n").nodes[2].spare


def test_a_count_gives_nodes_named_by_role_and_one_message_for_their_fault(load):
    text = "defaults: {family: cpu, host_memory_gib: 8}\n"
    text += "nodes: [{role: trainer, count: 2}, {role: sampler, count: 1}]"
    assert [node.name for node in load(text).nodes] == ["trainer-0", "trainer-1", "sampler-0"]
    with pytest.raises(BadInput) as refusal:
        load(text.replace("count: 2", "count: 50, family: cuda, card: H20"))
    assert len(str(refusal.value).splitlines()) == 1
    assert "has no `cards`" in str(refusal.value)
