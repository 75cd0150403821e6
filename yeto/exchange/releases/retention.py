"""Which releases of a stream no reader can need any more."""

import contextlib
from collections.abc import Collection

from yeto.exchange.records import Malformed
from yeto.exchange.releases.manifest import Stream
from yeto.store.base import Listed

KEPT_FULL_RELEASES = 2
"""The newest, and the one before it, which a slow sampler may still be fetching."""


def obsolete(stream: Stream, newest: str, kept: int = KEPT_FULL_RELEASES) -> list[Listed]:
    """Every object of the releases before the oldest kept full one. `newest` is the journal's last release."""
    by_release: dict[str, list[Listed]] = {}
    for listed in stream.store.objects(stream.folder):
        release, _, name = listed.key.removeprefix(stream.key("") + "/" if stream.folder else "").partition("/")
        if name and release[0].isdigit():
            by_release.setdefault(release, []).append(listed)
    # Only the chain counts: a superseded trainer may have left a full release that is not in the journal.
    release = newest
    fulls = 0
    while release in by_release:
        try:
            manifest = stream.manifest(release)
        except Malformed:  # the chain ends here, and a later full release does without the rest
            return [listed for name, objects in by_release.items() if fulls and name <= release for listed in objects]
        fulls += manifest.full is not None
        if fulls == kept:
            return [listed for name, objects in by_release.items() if name < release for listed in objects]
        release = manifest.previous or ""
    return []


def needed_to_build(stream: Stream, release: str) -> list[str]:
    """The release, and those before it back to a full one, as far as they can be read."""
    chain = [release]
    with contextlib.suppress(Malformed):
        manifest = stream.manifest(release)
        while manifest.full is None and manifest.parent and manifest.parent not in chain:
            chain.append(manifest.parent)
            manifest = stream.manifest(manifest.parent)
    return chain


def without_releases(stream: Stream, objects: list[Listed], releases: Collection[str]) -> list[Listed]:
    folders = tuple(f"{stream.key(release)}/" for release in releases)
    return [listed for listed in objects if not listed.key.startswith(folders)]


def prune(stream: Stream, newest: str, protected: Collection[str] = ()) -> None:
    for listed in without_releases(stream, obsolete(stream, newest), protected):
        stream.store.delete(listed.key)
