"""Reads stored releases, and says what is wrong with them."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from yeto.exchange.journal.entries import Released
from yeto.exchange.records import Malformed
from yeto.exchange.releases.manifest import Entry, Manifest, Stream, digest_of
from yeto.exchange.releases.mirror import chains
from yeto.exchange.releases.packs import TRANSFERS


def published_manifest(stream: Stream, release: Released) -> Manifest:
    manifest = stream.manifest(release.key)
    if release.digest and manifest.digest != release.digest:
        raise Malformed(stream.key(release.key), "does not have the digest that the journal gives it.")
    return manifest


def _pack_problems(stream: Stream, packs: Iterable[tuple[str, Entry]]) -> Iterator[str]:
    def check(located: tuple[str, Entry]) -> str | None:
        release, pack = located
        key = stream.key(release, pack.name)
        is_whole = digest_of(stream.store.get(key) or b"") == pack.digest
        return None if is_whole else f"{key} is missing, or does not match its digest."

    with ThreadPoolExecutor(TRANSFERS) as pool:
        yield from filter(None, pool.map(check, packs))


def build_problems(stream: Stream, release: Released) -> Iterator[str]:
    """The damage in what a sampler that starts now would fetch."""
    try:
        manifest = published_manifest(stream, release)
        stream.blocks(manifest.blocks)
        yield from _pack_problems(stream, chains(stream, release.key, manifest, None)[0].packs)
    except Malformed as damage:
        yield str(damage)


def own_problems(stream: Stream, release: Released) -> Iterator[str]:
    """The damage in the objects that this one release put in the store."""
    try:
        manifest = published_manifest(stream, release)
        stream.blocks(manifest.blocks)
    except Malformed as damage:
        yield str(damage)
        return
    yield from _pack_problems(stream, [(release.key, pack) for pack in (manifest.full or []) + (manifest.delta or [])])
