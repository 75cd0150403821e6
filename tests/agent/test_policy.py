from tests.support.runs import a_launch
from yeto.agent.policy import SILENCE_LIMIT_S, decide, watched_node
from yeto.exchange.entries import End, Start
from yeto.exchange.state import RunState

LAUNCHED = RunState().after(a_launch())
STARTED = LAUNCHED.after(Start(island="a"))


def test_an_island_is_started_once():
    assert decide(LAUNCHED, 0, {"a"}, {}, {}) == Start(island="a")
    assert decide(STARTED, 0, {"a"}, {}, {"b": SILENCE_LIMIT_S - 1}) is None


def test_a_crash_or_a_silent_node_fails_the_run():
    assert decide(STARTED, 0, {"a"}, {"a": "its last lines"}, {}) == End(state="failed", reason="its last lines")
    assert "node b has been silent" in decide(STARTED, 0, {"a"}, {}, {"b": SILENCE_LIMIT_S + 1}).reason


def test_an_agent_of_an_ended_or_older_launch_enters_nothing():
    for state in (STARTED.after(End(state="stopped")), STARTED.after(a_launch())):
        assert decide(state, 0, {"a"}, {"a": "crashed"}, {}) is None


def test_every_node_is_watched():
    assert sorted(watched_node(LAUNCHED, node) for node in "tab") == ["a", "b", "t"]
