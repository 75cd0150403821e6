"""A part: the gradient tests that one card can take, of the cases whose names match a pattern."""

import os
from xml.etree import ElementTree

import pytest

from tools.card_report.parts import answer, node_of, own_arguments

if __name__ == "__main__":
    scratch, folder, [pattern] = own_arguments()
    os.environ |= {"CARD_FAMILY": node_of(scratch)["family"], "ONLY_CASES": pattern}
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={folder}/tests.xml", f"--basetemp={folder}/t"]
    status = pytest.main([*options, "tests/trainer/test_gradient.py", "-k", "gradient_is or loras or converters"])
    tests = list(ElementTree.parse(folder / "tests.xml").iter("testcase"))
    failures = {
        test.attrib["name"]: outcome.attrib["message"][-400:]
        for test in tests
        for outcome in test
        if outcome.tag in ("failure", "error")
    }
    answer(ok=status == 0, passed=sum(not len(test) for test in tests), failures=failures)
