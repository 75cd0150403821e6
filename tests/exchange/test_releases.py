import json
import threading

import numpy as np
import pytest
import torch
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import rewrite, tensors_of
from yeto.errors import BadInput
from yeto.exchange.records import Malformed, NewerFormat
from yeto.exchange.releases import blocks as release_blocks
from yeto.exchange.releases import codec
from yeto.exchange.releases.manifest import MANIFEST, Stream, release_name
from yeto.exchange.releases.mirror import CopyDamaged, Mirror, chains
from yeto.exchange.releases.patched_copy import PatchingMirror
from yeto.exchange.releases.requantizer import Recipe, Requantizer
from yeto.exchange.releases.retention import prune
from yeto.exchange.releases.writer import ManifestWriter, upload_share
from yeto.quant.api import compare, requant
from yeto.quant.source import Source
from yeto.quant.writer import Piece, render
from yeto.store.file import FileStore


@given(
    st.sampled_from([1, 2, 4, 8]),
    st.integers(1, 3000),
    st.sampled_from([0, 0.01, 0.4, 1]),
    st.booleans(),
    st.integers(0, 999),
)
def test_a_block_survives_each_encoding(width, count, share, narrow, seed):
    random = np.random.default_rng(seed)
    old, other = (
        random.integers(*((-8, 8) if narrow else (-128, 128)), count * width, dtype=np.int8).view(f"u{width}")
        for _ in range(2)
    )
    new = np.where(random.random(count) < share, other, old)
    changed, encoding, payload = codec.encode_delta(old.view(np.uint8), new.view(np.uint8), width)
    assert changed == (old != new).sum()
    assert bool(payload) == bool(changed)
    assert (
        codec.decode(*codec.encode_whole(new.view(np.uint8), width), new.nbytes, width, None).tobytes() == new.tobytes()
    )
    if changed:
        assert codec.decode(encoding, payload, new.nbytes, width, old.view(np.uint8).copy()).tobytes() == new.tobytes()


@pytest.mark.parametrize(
    ("encoding", "payload"),
    [
        (0, zstandard.compress(bytes(1 << 26))),
        (2, (1).to_bytes(4, "little") + zstandard.compress(bytes(1 << 26))),
        (2, (9999).to_bytes(4, "little")),
        (2, (1).to_bytes(4, "little") + zstandard.compress(bytes([200, 0, 0, 0, 1, 0]))),
    ],
    ids=range(4),
)
def test_a_block_cannot_expand_past_its_size(encoding, payload):
    with pytest.raises(codec.BadBlock, match="past its stated size"):
        codec.decode(encoding, payload, 64, 2, np.zeros(64, np.uint8))


class Trainer:
    """Publishes checkpoints that drift a little, as several ranks would."""

    def __init__(self, base, folder, ranks=3):
        self.base, self.folder, self.ranks = base, folder, ranks
        self.stream = Stream(FileStore(folder / "store"), "stream")
        self.names, self.parent, self.writer = [], None, None

    def checkpoint(self, step):
        return self.folder / f"step{step}"

    def publish(self, full=False, final=False):
        step = len(self.names)
        torch.manual_seed(step)
        start = self.checkpoint(step - 1) if step else self.base
        rewrite(
            start,
            self.checkpoint(step),
            lambda all: {
                name: each * (1 + (torch.rand(each.shape) < 0.01)).to(each.dtype) for name, each in all.items()
            },
        )
        cut = release_blocks.BlockLayout(Source.open(self.checkpoint(step)).unquantized_layout())
        blocks = [
            release_blocks.as_bytes(
                render(each.content, "fp32")[0] if isinstance(each.content, Piece) else each.content
            )
            for each in cut.blocks
        ]
        name, owners, shares = release_name(step, 0), cut.owners(self.ranks), []
        for rank in range(self.ranks):
            own = [
                (at, blocks[at], self.parent and self.parent[at]) for at, owner in enumerate(owners) if owner == rank
            ]
            shares.append(upload_share(self.stream, name, cut, rank, own, delta=step > 0, full=full or not step))
        self.writer = self.writer or ManifestWriter(self.stream, cut)
        manifest, _ = self.writer.write(
            name,
            shares,
            format="bf16",
            step=step,
            derived_from=step,
            final=final,
            previous=self.names[-1] if step else None,
        )
        self.stream.announce(name, step)
        self.names, self.parent = [*self.names, name], blocks
        return manifest


@pytest.fixture
def trainer(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(release_blocks, "MAX_BLOCK_BYTES", 1024)
    trainer = Trainer(tiny("qwen3_moe"), tmp_path)
    for step in range(7):
        trainer.publish(full=step % 3 == 0)
    return trainer


@pytest.mark.parametrize("harm", [lambda data: data[:-1], lambda data: data + b"0", lambda data: data[::-1]])
def test_a_copy_that_changes_on_disk_is_told_from_a_whole_one(trainer, tmp_path, harm):
    mirror = Mirror(trainer.stream, tmp_path / "mirror")
    mirror.adopt(copy := mirror.build(trainer.names[1]))
    mirror.discard(mirror.build(trainer.names[2]))
    mirror.verify()
    file = next(copy.folder.glob("*.safetensors"))
    file.write_bytes(harm(file.read_bytes()))
    with pytest.raises(CopyDamaged, match=file.name):
        mirror.verify()


def test_a_digest_does_not_depend_on_the_number_of_ranks(tiny, tmp_path_factory):
    assert (
        len({Trainer(tiny("llama"), tmp_path_factory.mktemp("ranks"), ranks).publish().digest for ranks in (1, 2, 5)})
        == 1
    )


def test_a_late_or_lagging_sampler_takes_the_cheapest_way(trainer, tmp_path):
    def way(step, held):
        name = trainer.names[step]
        best = chains(
            trainer.stream, name, trainer.stream.manifest(name), None if held is None else trainer.names[held]
        )[0]
        return sorted({(int(release[:10]), pack.name.partition("-")[0]) for release, pack in best.packs})

    assert way(5, None) == [(3, "full"), (4, "delta"), (5, "delta")]
    assert way(4, 1) == [(2, "delta"), (3, "delta"), (4, "delta")]
    mirror = Mirror(trainer.stream, tmp_path / "mirror")
    for step in (1, 2, 5, 6):
        mirror.adopt(copy := mirror.build(trainer.names[step]))
        assert copy.digest == copy.manifest.digest
        assert compare(copy.folder, trainer.checkpoint(step)).identical
        assert len(list(mirror.folder.rglob("*.safetensors"))) == min(step, 2)  # the one in service, and a spare


@pytest.mark.parametrize("lost", [False, True])
def test_a_bad_delta_is_named_and_the_next_full_release_recovers(trainer, tmp_path, lost):
    mirror = Mirror(trainer.stream, tmp_path / "mirror")
    mirror.adopt(mirror.build(trainer.names[3]))
    key = trainer.stream.key(trainer.names[4], "delta-00001-000000.pack")
    trainer.stream.store.delete(key) if lost else trainer.stream.store.put(
        key, trainer.stream.store.get(key)[:-1] + b"\xee"
    )
    with pytest.raises(Malformed, match=key):
        mirror.build(trainer.names[5])
    assert compare(mirror.current.folder, trainer.checkpoint(3)).identical
    assert compare(mirror.build(trainer.names[6]).folder, trainer.checkpoint(6)).identical


def test_a_copy_that_rotted_on_disk_is_rebuilt_from_the_store(trainer, tmp_path):
    mirror = Mirror(trainer.stream, tmp_path / "mirror")
    mirror.adopt(mirror.build(trainer.names[4]))
    (mirror.current.folder / "model.safetensors").write_bytes(b"rot")
    assert compare(mirror.build(trainer.names[5]).folder, trainer.checkpoint(5)).identical


@pytest.mark.parametrize(
    ("change", "refusal", "message"),
    [
        (
            lambda manifest: manifest["files"][0].update(name="../../escaped"),
            Malformed,
            "'../../escaped' leaves its folder",
        ),
        (lambda manifest: manifest["full"][0].update(name="/etc/pack"), Malformed, "leaves its folder"),
        (lambda manifest: manifest["files"][-1].update(digest="0"), Malformed, "model.safetensors does not match"),
        (lambda manifest: manifest["full"].pop(), Malformed, "does not match"),
        (lambda manifest: manifest.update(format_version=9), NewerFormat, "RELEASE.json has format version 9"),
    ],
)
def test_a_bad_manifest_is_refused(trainer, tmp_path, change, refusal, message):
    key = trainer.stream.key(trainer.names[0], MANIFEST)
    change(manifest := json.loads(trainer.stream.store.get(key)))
    trainer.stream.store.put(key, json.dumps(manifest).encode())
    with pytest.raises(refusal, match=message):
        Mirror(trainer.stream, tmp_path / "mirror").build(trainer.names[0])
    assert not list(tmp_path.glob("mirror/**/*.safetensors"))


def test_retention_keeps_two_whole_chains(trainer, tmp_path):
    prune(trainer.stream, trainer.names[6])
    assert trainer.stream.store.folders("stream") == [*trainer.names[3:], "blocks"]
    assert compare(
        Mirror(trainer.stream, tmp_path / "mirror").build(trainer.names[5]).folder, trainer.checkpoint(5)
    ).identical


def test_follow_can_be_killed_at_any_write_and_ends_with_a_last_pass(trainer, tmp_path):
    class Dying(FileStore):
        writes_left = 0

        def put(self, key, data):
            self.writes_left -= 1
            if self.writes_left < 0:
                raise InterruptedError
            super().put(key, data)

    def follow(ended=lambda: True):
        Requantizer(trainer.stream, target, tmp_path / "scratch", Recipe()).run(
            threading.Event(), lambda *_: None, ended
        )

    target = Stream(Dying(tmp_path / "target"), "")
    for writes in range(8):
        target.store.writes_left = writes
        with pytest.raises(InterruptedError):
            follow()
    target.store.writes_left = 1000
    follow(ended=lambda: bool(trainer.publish()))  # a release that lands just as the run ends

    release, steps = target.latest().release, []
    built = Mirror(target, tmp_path / "mirror").build(release).folder
    while release in target.store.folders(""):
        steps.append(target.manifest(release).derived_from)
        release = target.manifest(release).previous
    assert steps == [7, 6, 5, 4, 3]
    requant(trainer.checkpoint(7), tmp_path / "converted")
    assert all(file.read_bytes() == (built / file.name).read_bytes() for file in (tmp_path / "converted").iterdir())
    with pytest.raises(BadInput, match="written by a trainer"):
        Requantizer(target, trainer.stream, tmp_path / "scratch", Recipe())


def test_a_sampler_holds_one_copy_and_patches_it_where_it_lies(trainer, tmp_path):
    mirror = PatchingMirror(trainer.stream, tmp_path / "mirror")
    mirror.commit(mirror.stage(trainer.names[1]))
    file = mirror.current.folder / "model.safetensors"
    inode = file.stat().st_ino
    for before, step in ((1, 2), (2, 5), (5, 6)):
        staged = mirror.stage(trainer.names[step])
        assert compare(mirror.current.folder, trainer.checkpoint(before)).identical
        mirror.commit(staged)
        assert compare(file.parent, trainer.checkpoint(step)).identical
        assert file.stat().st_ino == inode
        assert list(mirror.folder.rglob("*.safetensors")) == [file]
        assert not list((mirror.folder / "packs").iterdir())
        assert staged.copy.digest == staged.copy.manifest.digest
        old, new = (tensors_of(trainer.checkpoint(number)) for number in (before, step))
        assert staged.copy.changed == {name for name in new if not new[name].equal(old[name])} != set(new)
    mirror.verify()


def test_a_release_that_would_give_other_bytes_is_never_written(trainer, tmp_path):
    mirror = PatchingMirror(trainer.stream, tmp_path / "mirror")
    mirror.commit(mirror.stage(trainer.names[3]))
    manifest = trainer.stream.manifest(trainer.names[4])
    files = [file.model_copy(update={"digest": "0"}) for file in manifest.files]
    key = trainer.stream.key(trainer.names[4], "RELEASE.json")
    trainer.stream.store.put(key, manifest.model_copy(update={"files": files}).encode())
    with pytest.raises(Malformed, match="does not match its publisher's digest"):
        mirror.stage(trainer.names[4])
    assert compare(mirror.current.folder, trainer.checkpoint(3)).identical


@pytest.mark.parametrize("harm", [lambda data: b"rot", lambda data: data[::-1], lambda data: data + b"0", None])
def test_a_patched_copy_that_rotted_is_repaired_from_the_store(trainer, tmp_path, harm):
    mirror = PatchingMirror(trainer.stream, tmp_path / "mirror")
    mirror.commit(mirror.stage(trainer.names[4]))
    file = mirror.current.folder / "model.safetensors"
    file.write_bytes(harm(file.read_bytes())) if harm else file.unlink()
    mirror.commit(mirror.stage(trainer.names[5]))
    mirror.verify()
    assert compare(mirror.current.folder, trainer.checkpoint(5)).identical
