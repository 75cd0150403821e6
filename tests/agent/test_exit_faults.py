"""What the agent makes of a worker that has ended. These workers are real processes."""

import sys

import pytest

from tests.support.runs import open_run
from yeto.agent.worker_process import WorkerProcess
from yeto.exchange.nodes.assignment import FOLDER_VARIABLE, WorkerPlan
from yeto.hardware.failures import diagnose_exit

PRELUDE = """
import os, signal, traceback
from yeto.processes import run_worker
from yeto.serving.process import CannotStart

def warn():
    try:
        import absent_package
    except ImportError:
        traceback.print_exc()

def fail(error):
    def work():
        raise error
    run_worker(work)

def fail_while_handling():
    try:
        import absent_package
    except ImportError:
        raise ValueError("another reason")
"""


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ("import absent_package", "config"),
        ("run_worker(lambda: __import__('absent_package'))", "config"),
        ("warn(); fail(ValueError('another reason'))", "crash"),
        ("print('ModuleNotFoundError: optional'); raise ValueError", "crash"),
        ("warn(); os._exit(7)", "crash"),
        ("warn(); os.kill(os.getpid(), signal.SIGABRT)", "crash"),
        ("run_worker(fail_while_handling)", "crash"),
        ("print('uncorrectable ECC error encountered'); fail(ValueError())", "card"),
        ("fail(CannotStart('The engine exited. Its last lines:\\nModuleNotFoundError: optional\\nbye'))", "crash"),
    ],
)
def test_only_the_final_error_can_fail_the_run(tmp_path, monkeypatch, script, kind):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    argv = [sys.executable, "-c", PRELUDE + script]
    worker = WorkerProcess(WorkerPlan(island="i", argv=argv, env={}), argv, 1, open_run(tmp_path / "store", "r"), "n")
    worker.process.wait()
    assert worker.fault(hang_s=60).kind == kind


@pytest.mark.parametrize(
    "consequence",
    [
        "RuntimeError: Engine core initialization failed. See root cause above.",
        "RuntimeError: Connection closed by peer",
    ],
)
def test_an_error_that_follows_from_another_process_leads_back_to_it(consequence):
    header = "Traceback (most recent call last):\n  File 'x', line 1\n"
    log = f"{header}ModuleNotFoundError: optional\n(Core) {header}OutOfMemoryError\n(Server) {header}{consequence}\n"
    assert diagnose_exit(log, 1).cause == "a card ran out of memory"
