"""The protocol's invariants, checked from the store alone."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from yeto.exchange.checkpoints import INDEX, Index, checkpoint_folder, checkpoint_store
from yeto.exchange.entries import Drop, Entry, GroupPlace, Released, Step
from yeto.exchange.heartbeats import read_heartbeats
from yeto.exchange.journal import Journal
from yeto.exchange.records import Malformed, require
from yeto.exchange.releases.manifest import Stream, digest_of
from yeto.exchange.releases.mirror import routes
from yeto.exchange.samples import Group
from yeto.exchange.state import RunState
from yeto.report.recoveries import Recovery, recoveries


@dataclass
class Audit:
    trained: int = 0
    dropped: int = 0
    open: int = 0
    lost: int = 0
    """Prompts that are unaccounted for, or whose sample a replay would need and not find."""
    repeated: int = 0
    too_old: int = 0
    bad_releases: int = 0
    """Those that can't be built, and groups from weights that nobody published."""
    bad_checkpoints: int = 0
    left_running: int = 0
    ok: bool = True
    problems: list[str] = field(default_factory=list)
    recoveries: list[Recovery] = field(default_factory=list)

    def found(self, kind: str, problem: str) -> None:
        setattr(self, kind, getattr(self, kind) + 1)
        self.ok = False
        if len(self.problems) < 50:
            self.problems.append(problem)


def audit_run(journal: Journal) -> Audit:
    run = journal.run
    audit = Audit()
    listed = run.store.objects(f"{run.folder}/journal")
    records = []
    try:
        for record in journal.history(range(int(listed[-1].key.rpartition("/")[2]) + 1)):
            records.append(record)
    except Malformed as damage:
        audit.found("lost", str(damage))
        return audit
    entries = [record.entry for record in records]
    state = RunState()
    limits = {}
    for entry in entries:
        state = state.after(entry)
        limits[state.entered_steps + 1] = state.spec.job.rollout.max_age
    audit.recoveries = recoveries(records)
    _check_prompts(audit, entries, state)
    _check_samples(audit, journal, entries, state, limits)
    # A live run removes what it no longer needs meanwhile, so each fault is held against its newest state.
    for release in state.releases.values():
        for problem in _release_problems(Stream(run.store, run.stream(release.format)), release):
            if journal.refresh().releases.get(release.format) == release:
                audit.found("bad_releases", problem)
    _check_checkpoints(audit, journal, state)
    if state.end:
        _check_nothing_runs(audit, journal, state)
    return audit


def _check_nothing_runs(audit: Audit, journal: Journal, state: RunState) -> None:
    run = journal.run
    for node, beat in read_heartbeats(run, state).items():
        ended = run.store.get_with_age(run.journal_key(state.entries - 1))
        if beat and ended and any(worker.pids for worker in beat[0].workers.values()) and ended[1] - beat[1] > 10:
            audit.found("left_running", f"{node} still had workers more than 10 s after the run's end.")


def _check_prompts(audit: Audit, entries: list[Entry], state: RunState) -> None:
    trained = [place.prompt for entry in entries if isinstance(entry, Step) for place in entry.groups]
    dropped = [prompt for entry in entries if isinstance(entry, Drop) for prompt in entry.reasons]
    audit.trained = len(trained)
    audit.dropped = len(dropped)
    audit.open = len(state.open)
    fates = Counter([*trained, *dropped, *state.open])
    for prompt in sorted({*range(state.next_prompt), *fates}):
        if fates[prompt] != 1:
            audit.found(
                "repeated" if fates[prompt] else "lost",
                f"Prompt {prompt} is trained, dropped or open {fates[prompt]} times.",
            )


def _covered_step(state: RunState) -> int:
    return state.checkpoints[0].step if len(state.checkpoints) >= state.spec.job.checkpoint.keep else 0


def _check_samples(
    audit: Audit, journal: Journal, entries: list[Entry], state: RunState, limits: dict[int, int]
) -> None:
    """Those before the oldest kept checkpoint may be gone."""
    run = journal.run
    digests = {entry.digest for entry in entries if isinstance(entry, Released)}
    covered = _covered_step(state)
    places = [
        (entry.step, at) for entry in entries if isinstance(entry, Step) and entry.step > covered for at in entry.groups
    ]

    def check(step: int, place: GroupPlace) -> tuple[str, str] | None:
        key = run.sample_key(place.shard, place.position)
        try:
            group = require(Group, run.store, key)
        except Malformed as damage:
            return ("lost", str(damage)) if step > _covered_step(journal.refresh()) else None
        if group.prompt != place.prompt or not group.answers:
            return "lost", f"{key} does not hold the answers to prompt {place.prompt}."
        if group.release_digest not in digests:
            return "bad_releases", f"{key} comes from weights that no trainer published."
        age = step - 1 - group.oldest_release
        return ("too_old", f"{key} was {age} steps old in step {step}.") if age > limits.get(step, age) else None

    with ThreadPoolExecutor(16) as pool:
        for problem in filter(None, pool.map(lambda located: check(*located), places)):
            audit.found(*problem)


def _release_problems(stream: Stream, release: Released) -> Iterator[str]:
    """The newest one, as a sampler that starts now would fetch it."""
    try:
        manifest = stream.manifest(release.key)
        if manifest.digest != release.digest:
            yield f"{stream.key(release.key)} does not have the digest that the journal gives it."
        stream.blocks(manifest.blocks)
        for name, pack in routes(stream, release.key, manifest, None)[0].packs:
            if digest_of(stream.store.get(stream.key(name, pack.name)) or b"") != pack.digest:
                yield f"{stream.key(name, pack.name)} is missing, or does not match its digest."
    except Malformed as damage:
        yield str(damage)


def _check_checkpoints(audit: Audit, journal: Journal, state: RunState) -> None:
    """By their sizes, since reading them would take as long as a restart. A mount that is not here is left out."""
    store = checkpoint_store(journal.run, state.spec.job)
    if store is not journal.run.store and not store.folders(""):
        return
    for checkpoint in state.checkpoints:
        folder = checkpoint_folder(journal.run, checkpoint.key)
        sizes = dict(store.objects(folder))
        try:
            for file in require(Index, store, f"{folder}/{INDEX}").files:
                if sizes.get(f"{folder}/{file.name}") != file.size:
                    raise Malformed(f"{folder}/{file.name}", "is missing, or has another size than its index says.")
        except Malformed as damage:
            if checkpoint in journal.refresh().checkpoints:
                audit.found("bad_checkpoints", str(damage))
