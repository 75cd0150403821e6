import json
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cards import npu_table
from yeto.hardware.catalog import Catalog
from yeto.hardware.health import cards_from
from yeto.hardware.smi import CardToolError, read_cards
from yeto.hardware.smi.ascend import with_logic_ids

NVIDIA_TABLE = """
| GPU  Name                 Persistence-M | Bus-Id          Disp.A | Volatile Uncorr. ECC |
|=========================================+========================+======================|
|   0  NVIDIA H20-3e                  On  |   00000000:18:00.0 Off |                    0 |
| N/A   30C    P0             70W /  500W |      12MiB / 143771MiB |      0%      Default |
|   1  NVIDIA H20-3e                  Off |   00000000:2A:00.0 Off |                    0 |
|ERR!  ERR!  ERR!            ERR! /  500W |       0MiB / 143771MiB |    ERR!      Default |
| MIG devices:                                                                            |
|  0    1   0   0  |              37MiB / 40192MiB    | 42      0 |  3   0    2    0    0 |
"""
KEY_VALUES = """
Attached PPUs                               : 1
PPU 00000001:C9:00.0
    Product Name                            : ZW-M890P
    BAR1 Memory Usage
        Total                               : 64 MiB
    Memory Usage
        Total                               : 147456 MiB
        Used                                : 3 MiB
    MIG Mode
        Pending                             : Enabled
    Remapped Rows
        Pending                             : Yes
"""


def brief(cards):
    return [(card.index, card.name, card.memory_total_mib, card.memory_used_mib, card.health) for card in cards]


def test_every_published_sample(shared):
    samples = sorted([*shared.glob("samples/*-smi/*.txt"), *shared.glob("cases/cards/*-smi/*.txt")])
    assert len(samples) > 30
    for path in samples:
        expected = json.loads(path.with_suffix(".json").read_text())["cards"]
        try:
            found = [asdict(card) for card in read_cards(path.parent.name, path.read_text())]
        except CardToolError:
            found = []
        assert len(found) == len(expected), path.name
        for ours, theirs in zip(found, expected, strict=True):
            assert {key: ours[key] for key in theirs if key in ours} == {
                key: theirs[key] for key in theirs if key in ours
            }, path.name


@pytest.mark.parametrize(
    ("tool", "text", "expected"),
    [
        ("nvidia-smi", NVIDIA_TABLE, [(0, "NVIDIA H20-3e", 143771, 12, None), (1, "NVIDIA H20-3e", 143771, 0, "ERR!")]),
        ("ppu-smi", KEY_VALUES, [(0, "ZW-M890P", 147456, 3, "remapped_rows.pending: Yes")]),
        ("nvidia-smi", "memory.used [MiB],name,index\r\n5 MiB,NVIDIA L20,3\r\n", [(3, "NVIDIA L20", None, 5, None)]),
        ("ppu-smi", "a notice, of sorts\n2, PPU-ZW810E, 98304, 7", [(2, "PPU-ZW810E", 98304, 7, None)]),
        ("npu-smi", npu_table(1, "910B4-1", 60000, {0: "Alarm"}, first_id=96), [(0, "910B4-1", 65536, 60000, "Alarm")]),
    ],
    ids=range(5),
)
def test_each_form(tool, text, expected):
    assert brief(read_cards(tool, text)) == expected


@pytest.mark.parametrize(
    "text", ["", "No devices were found", "0, NVIDIA L20, 46068, 0\nUnable to determine the device handle for GPU1"]
)
def test_an_error_is_never_zero_cards(text):
    with pytest.raises(CardToolError):
        read_cards("nvidia-smi", text)


def test_a_health_query_that_fails_costs_nothing_and_one_that_answers_counts():
    listing = {"status": 0, "output": "0, NVIDIA L20, 46068, 0, 30"}
    assert cards_from("cuda", [listing, {"status": 2, "output": 'Field "x" is not a valid field'}])[0].health is None
    assert (
        cards_from("cuda", [listing, {"status": 0, "output": "0, 0, No, Yes"}])[0].health
        == "remapped_rows.failure: Yes"
    )


def test_logic_ids_come_from_the_map_when_it_is_this_tables():
    table = read_cards("npu-smi", npu_table(2, first_id=4))
    header = "NPU ID  Chip ID  Chip Logic ID  Chip Phy-ID  Chip Name\n"
    swapped = read_cards("npu-smi", header + "4 0 1 4 Ascend910\n4 1 - - Mcu\n5 0 0 5 Ascend910")
    assert [(card.index, card.physical_id) for card in with_logic_ids(table, swapped)] == [(0, 5), (1, 4)]
    assert with_logic_ids(table, swapped[:1]) == table
    assert swapped[0].model == "910C"
    assert Catalog().find(read_cards("npu-smi", npu_table(1, "Ascend910"))[0].model) is None


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("NVIDIA H20", "H20"),
        ("nvidia h200", "H200"),
        ("NVIDIA GeForce RTX 4090 D", "RTX 4090 D"),
        ("ZW-M890P", "M890"),
        ("910B", None),
        ("L40", None),
        ("PPU", None),
    ],
)
def test_whole_names_match_and_prefixes_do_not(spelling, name):
    assert getattr(Catalog().find(spelling), "name", None) == name


@given(st.integers(1, 16), st.integers(0, 65536), st.integers(0, 40000), st.integers(1, 9))
def test_a_tables_spacing_does_not_matter(count, used, first_id, spaces):
    text = npu_table(count, used=used, first_id=first_id).replace("  ", " " * spaces).replace("\n", " \r\n")
    assert brief(read_cards("npu-smi", text)) == [(index, "910B3", 65536, used, "OK") for index in range(count)]


@given(st.sampled_from(["npu-smi", "ppu-smi"]), st.text("|,/ :.\n019aNA[]", max_size=60))
def test_any_text_gives_cards_or_the_tools_error(tool, text):
    try:
        assert read_cards(tool, text)
    except CardToolError as error:
        assert tool in str(error)


@given(st.permutations(["NVIDIA L20", "46068", "[N/A]", "00000000:18:00.0", "P0"]), st.integers(0, 3))
def test_columns_without_a_header_are_found_in_any_order_and_number(columns, missing):
    kept = [cell for cell in columns if cell not in ["[N/A]", "00000000:18:00.0", "P0"][:missing]]
    assert brief(read_cards("nvidia-smi", ", ".join(kept))) == [(0, "NVIDIA L20", 46068, None, None)]


@pytest.mark.parametrize("error", ["ERR!", "[Unknown Error]", "[GPU requires reset]", "[N/A]"])
def test_error_text_is_no_name(error):
    [card] = read_cards("nvidia-smi", f"index, name, memory.total [MiB]\n0, {error}, 46068 MiB")
    assert (card.name, card.memory_total_mib) == (None, 46068)


def test_a_map_without_logic_ids_goes_by_npu_ids():
    text = "NPU ID  Slot ID  Chip ID  Chip Phy-ID  Chip Name\n0  4  0  4  Ascend950PR\n1  5  0  5  Ascend950PR"
    assert [(card.index, card.physical_id) for card in read_cards("npu-smi", text)] == [(0, 4), (1, 5)]
