"""Traces of chosen steps, for a viewer such as Perfetto."""

import gzip
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from yeto.exchange.nodes.assignment import WorkerContext, island_folder
from yeto.modeling.devices import Device

log = logging.getLogger(__name__)


@contextmanager
def saving_trace(context: WorkerContext, device: Device, step: int) -> Iterator[None]:
    with device.profiler() as profiler:
        yield
    run = context.journal.run
    with tempfile.TemporaryDirectory(dir=island_folder(context.journal.incarnation)) as scratch:
        trace = Path(scratch, "trace.json")
        packed = Path(scratch, "trace.json.gz")
        profiler.export_chrome_trace(str(trace))
        context.report_progress()
        with trace.open("rb") as source, gzip.open(packed, "wb", compresslevel=1) as target:
            shutil.copyfileobj(source, target)
        run.store.upload(run.profile_key(step), packed)
    log.info("saved the trace of step %d as %s", step, run.profile_key(step))
