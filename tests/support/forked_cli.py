"""Runs a command of yeto's in a fork of a process that has imported the launcher already.

Imports are most of a short command's time, and the tests run hundreds of commands.
"""

import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.pool import enter_network
from yeto.cli.main import main

_PRELOADED = [
    *("boto3", "yeto.cli.main", "yeto.api.launch_stages", "yeto.api.job_plan"),
    *("yeto.pool.transports.asyncssh", "yeto.report.status", "yeto.report.export"),
]
_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload([__name__, *_PRELOADED])


def _become_yeto(arguments, variables, cwd, network, output_folder):
    gc.freeze()  # a collection would copy every page that it visits
    if network:
        enter_network(network)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        with (output_folder / name).open("wb") as file:
            os.dup2(file.fileno(), descriptor)
    sys.argv = ["yeto", *arguments]
    main()


def run_forked(arguments, *, variables, cwd, network, timeout):
    """Like `subprocess.run` of `yeto ARGUMENTS`, with its output as text. `network` is a namespace's file, or None."""
    with tempfile.TemporaryDirectory() as folder:
        output_folder = Path(folder)
        child = _FORK_SERVER.Process(target=_become_yeto, args=(arguments, variables, cwd, network, output_folder))
        child.start()
        try:
            child.join(timeout)
            if child.is_alive():
                raise subprocess.TimeoutExpired(["yeto", *arguments], timeout)
        finally:
            child.kill()
        stdout, stderr = ((output_folder / name).read_text() for name in ("stdout", "stderr"))
    return subprocess.CompletedProcess(["yeto", *arguments], child.exitcode, stdout, stderr)
