"""`follow`: turns each BF16 release of a stream into a quantized release of another."""

import itertools
import os
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from yeto.config.store_address import StoreAddress
from yeto.errors import BadInput
from yeto.exchange.journal.journal import Journal
from yeto.exchange.records import Malformed
from yeto.exchange.releases.blocks import BlockLayout, as_bytes
from yeto.exchange.releases.manifest import Manifest, Stream, digest_of, release_name
from yeto.exchange.releases.mirror import LocalRelease, Mirror
from yeto.exchange.releases.retention import prune
from yeto.exchange.releases.writer import ManifestWriter, upload_share
from yeto.exchange.run import RUNS, Run
from yeto.families import Scheme
from yeto.quant.convert import plan_layout
from yeto.quant.files.tensor_file import Array
from yeto.quant.grid import Divide
from yeto.quant.source import Source
from yeto.quant.writer import Piece, render
from yeto.store.factory import open_store


@dataclass(frozen=True)
class Recipe:
    """How to quantize: the arguments of `requant`."""

    scheme: Scheme | None = None
    template: Path | None = None
    awq: Path | None = None
    divide: Divide = "fp32"


def open_stream(address: StoreAddress) -> Stream:
    return Stream(open_store(address), "")


def run_has_ended(stream: StoreAddress) -> bool:
    """Whether the run that writes the stream has ended. False for a stream that lies in no run."""
    match = re.fullmatch(rf"(.+)/{RUNS}/([^/]+)/[^/]+", stream.url)
    if not match:
        return False
    store_url, name = match.groups()
    run = Run(open_store(stream.model_copy(update={"url": store_url})), name)
    return Journal(run).refresh().end is not None


class Requantizer:
    """Converts each BF16 release of `source` to a quantized release of `target`.

    All that it remembers is the target's LATEST.json, which it writes last. So it may be killed at any point.
    """

    def __init__(self, source: Stream, target: Stream, scratch: Path, recipe: Recipe) -> None:
        self.source = source
        self.target = target
        self.recipe = recipe
        self.inputs = Mirror(source, scratch / "source")
        self.outputs = Mirror(target, scratch / "target")
        latest = target.latest()
        self.newest = latest.release if latest else None
        self.converted = target.manifest(self.newest) if self.newest else None
        if self.converted and self.converted.source is None:
            raise BadInput(f"{target.store.url} is written by a trainer. Name another stream to write.")

    def run(self, stop: threading.Event, report: Callable[[Manifest, int], None], ended: Callable[[], bool]) -> None:
        """Convert until the final release, or for one last pass after `stop` is set or `ended()` is true."""
        while True:
            last_pass = stop.is_set() or ended()
            for release in self.pending():
                report(*self.convert(release))
            if last_pass or (self.converted and self.converted.final):
                return
            stop.wait(max(1.0, self.source.store.poll_seconds))

    def pending(self) -> list[str]:
        """The source's releases after the last one converted, oldest first. Pruned ones are passed over."""
        latest = self.source.latest()
        release = latest.release if latest else None
        done = self.converted.source if self.converted else None
        chain: list[str] = []
        while release and release != done and release not in chain:
            try:
                manifest = self.source.manifest(release)
            except Malformed:
                if not chain:
                    raise
                break
            if manifest.format != "bf16":
                raise BadInput(
                    f"{self.source.key(release)} is already quantized ({manifest.format}). Follow a BF16 stream."
                )
            if self.converted and manifest.step < self.converted.step:
                break
            chain.append(release)
            release = manifest.previous
        return chain[::-1]

    def convert(self, release: str) -> tuple[Manifest, int]:
        copy = self.inputs.build(release)
        self.inputs.adopt(copy)
        layout = plan_layout(Source.open(copy.folder, self.recipe.awq), self.recipe.scheme, self.recipe.template)
        block_layout = BlockLayout(layout)
        parent = self._parent(block_layout)
        name = release_name(copy.manifest.step, int.from_bytes(os.urandom(4), "little"))
        full = parent is None or copy.manifest.full is not None
        writer = ManifestWriter(self.target, block_layout)
        blocks = self._blocks(block_layout, parent, writer.digests)
        share = upload_share(self.target, name, block_layout, 0, blocks, delta=parent is not None, full=full)
        fields = {"step": copy.manifest.step, "derived_from": copy.manifest.derived_from, "final": copy.manifest.final}
        self.converted, size = writer.write(
            name, [share], format=layout.format, source=release, previous=self.newest, **fields
        )
        self.target.announce(name, copy.manifest.step)
        self.newest = name
        if full:
            prune(self.target, name)
        return self.converted, size

    def _parent(self, block_layout: BlockLayout) -> LocalRelease | None:
        """The last release's published bytes, if a delta can apply to them."""
        if not self.newest or not self.converted or self.converted.blocks != digest_of(block_layout.record.encode()):
            return None
        try:
            self.outputs.adopt(self.outputs.build(self.newest))
        except Malformed:
            return None
        return self.outputs.current

    def _blocks(
        self, block_layout: BlockLayout, parent: LocalRelease | None, digests: list[str]
    ) -> Iterator[tuple[int, Array, Array | None]]:
        """Yield each block's number, its new bytes and its bytes in the parent. `digests` is filled in on the way."""
        numbered = enumerate(block_layout.blocks)
        for file in block_layout.record.files:
            offset = 0
            for number, block in itertools.islice(numbered, len(file.blocks)):
                content = block.content
                if isinstance(content, Piece):
                    content, _ = render(content, self.recipe.divide)
                new = as_bytes(content)
                old = np.fromfile(parent.folder / file.name, np.uint8, block.size, offset=offset) if parent else None
                digests[number] = digest_of(new)
                yield number, new, old
                offset += block.size
