"""Writes releases with no collectives: each rank uploads its own blocks, and the first then writes the manifest."""

import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from yeto.exchange.records import Record, await_record
from yeto.exchange.releases.blocks import BlockLayout
from yeto.exchange.releases.codec import encode_delta, encode_whole
from yeto.exchange.releases.manifest import MANIFEST, Entry, Manifest, Stream, combined, digest_of
from yeto.exchange.releases.packs import TRANSFERS, PackWriter
from yeto.quant.files.tensor_file import Array


class RankUpload(Record):
    """What one rank uploaded for a release."""

    delta: list[Entry] | None
    full: list[Entry] | None
    digests: dict[int, str]
    """Of each block that changed."""
    changed_codes: int


def upload_share(
    stream: Stream,
    release: str,
    block_layout: BlockLayout,
    rank: int,
    blocks: Iterable[tuple[int, Array, Array | None]],
    *,
    delta: bool,
    full: bool,
) -> RankUpload:
    """Encode and upload one rank's blocks.

    `blocks` yields each block's number, its bytes, and its bytes in the parent.
    """
    digests = {}
    changed_codes = 0
    with ThreadPoolExecutor(TRANSFERS) as pool:
        deltas, wholes = (PackWriter(stream, release, f"{kind}-{rank:05d}", pool) for kind in ("delta", "full"))
        for number, new, old in blocks:
            width = block_layout.blocks[number].width
            changed = 0
            if delta:
                assert old is not None
                changed, encoding, payload = encode_delta(old, new, width)
                if block_layout.blocks[number].holds_codes:
                    changed_codes += changed
                if changed:
                    deltas.add(number, encoding, payload)
            if full:
                wholes.add(number, *encode_whole(new, width))
            if changed or full:
                digests[number] = digest_of(new)
        return RankUpload(
            delta=deltas.close() if delta else None,
            full=wholes.close() if full else None,
            digests=digests,
            changed_codes=changed_codes,
        )


def _share_key(stream: Stream, release: str, rank: int) -> str:
    return stream.key(release, f"share-{rank:05d}.json")


def hand_in(stream: Stream, release: str, rank: int, share: RankUpload) -> None:
    stream.store.put(_share_key(stream, release, rank), share.encode())


def collect(stream: Stream, release: str, ranks: range, still_wanted: Callable[[], object]) -> list[RankUpload]:
    """Wait for the other ranks' shares. `still_wanted` raises to end the wait."""
    with ThreadPoolExecutor(16) as pool:
        keys = (_share_key(stream, release, rank) for rank in ranks)
        return list(pool.map(lambda key: await_record(RankUpload, stream.store, key, still_wanted), keys))


class ManifestWriter:
    """Keeps every block's digest from one release to the next."""

    def __init__(self, stream: Stream, block_layout: BlockLayout) -> None:
        self.stream = stream
        self.block_layout = block_layout
        self.digests = [""] * len(block_layout.blocks)
        self._encoded_blocks = block_layout.record.encode()
        self.blocks = digest_of(self._encoded_blocks)

    def write(self, release: str, shares: list[RankUpload], **fields: Any) -> tuple[Manifest, int]:
        """Join the ranks' uploads in a manifest, and store it. Returns it, and the bytes that the release took."""
        for share in shares:
            for number, digest in share.digests.items():
                self.digests[number] = digest
        assert all(self.digests), "some block was published by no rank"
        remaining = iter(self.digests)
        files = [
            Entry(
                name=file.name,
                size=sum(size for size, _ in file.blocks),
                digest=combined(itertools.islice(remaining, len(file.blocks))),
            )
            for file in self.block_layout.record.files
        ]
        delta = None if shares[0].delta is None else [pack for share in shares for pack in share.delta or ()]
        full = None if shares[0].full is None else [pack for share in shares for pack in share.full or ()]
        if full is not None:  # a full release repairs whatever was damaged, this table too
            self.stream.store.put(self.stream.key("blocks", self.blocks), self._encoded_blocks)
        parent = None if delta is None else fields["previous"]
        manifest = Manifest(blocks=self.blocks, files=files, delta=delta, full=full, parent=parent, **fields)
        encoded = manifest.encode()
        self.stream.store.put(self.stream.key(release, MANIFEST), encoded)
        records = len(encoded) + sum(len(share.encode()) for share in shares[1:])
        return manifest, records + sum(pack.size for pack in [*(delta or ()), *(full or ())])
