import os
import time

from tests.support.runs import a_launch, open_run
from yeto.exchange.journal.entries import Exclude, Fault
from yeto.exchange.journal.journal import Journal
from yeto.exchange.nodes.heartbeats import ROLL_NODES, Heartbeat, live_nodes, recent_heartbeats, write_roll


def test_a_large_pools_roll_is_used_only_while_it_is_fresh(tmp_path):
    run = open_run(tmp_path, "r")
    state = Journal(run).append(lambda _: a_launch([f"s{number}" for number in range(ROLL_NODES)]))
    run.store.put(run.heartbeat_key("s3"), Heartbeat(launch=0, counter=1).encode())
    write_roll(run, state)
    run.store.put(run.heartbeat_key("s3"), Heartbeat(launch=0, counter=2).encode())

    def seen_with_roll_of_age(seconds):
        os.utime(tmp_path / run.folder / "roll.json", (time.time() - seconds,) * 2)
        beats = recent_heartbeats(run, state)
        assert beats.keys() == state.agents.keys()
        assert beats["s4"] is None
        return beats["s3"]

    heartbeat, age = seen_with_roll_of_age(2)
    assert heartbeat.counter == 1
    assert age > 1.5
    assert seen_with_roll_of_age(60)[0].counter == 2


def test_a_lost_node_is_not_live_however_fresh_its_heartbeat(tmp_path):
    journal = Journal(run := open_run(tmp_path, "r"))
    for node in journal.append(lambda _: a_launch()).agents:
        run.store.put(run.heartbeat_key(node), Heartbeat(launch=0, counter=1).encode())
    state = journal.append(lambda _: Exclude(node="a", why="lost", fault=Fault(node="a", what="", kind="node")))
    assert live_nodes(run, state) == {"t", "b"}
