"""The store of a short run, written by the real exchange code with no process behind it."""

from tests.support.runs import a_launch, an_answer, open_run
from yeto.controller.group_checks import ModelLimits
from yeto.controller.sample_collector import SampleCollector
from yeto.exchange.journal.entries import Fault, Released, Start, Trained
from yeto.exchange.journal.journal import FencedJournal, Journal
from yeto.exchange.journal.state import shard_name
from yeto.exchange.metrics import write_metrics
from yeto.exchange.prompts import EncodedRows
from yeto.exchange.releases.blocks import BlockLayout, as_bytes
from yeto.exchange.releases.manifest import Stream, release_name
from yeto.exchange.releases.writer import ManifestWriter, upload_share
from yeto.exchange.samples import Group
from yeto.quant.source import Source
from yeto.quant.writer import Piece, render
from yeto.trainer.metrics import describe


def _publish(journal, cut, step):
    stream, name = Stream(journal.run.store, journal.run.stream("w4a8")), release_name(step, 0)
    contents = (
        render(each.content, "fp32")[0] if isinstance(each.content, Piece) else each.content for each in cut.blocks
    )
    share = upload_share(
        stream, name, cut, 0, ((at, as_bytes(each), None) for at, each in enumerate(contents)), delta=False, full=True
    )
    manifest, _ = ManifestWriter(stream, cut).write(name, [share], format="w4a8", step=step, derived_from=step)
    journal.append(lambda _: Released(format="w4a8", step=step, key=name, digest=manifest.digest))
    return manifest.digest


def write_history(folder, model, name="r", text="an answer", sampler="a", **settings):
    run, rows = open_run(folder, name), EncodedRows()
    rows.add({"messages": [{"role": "user", "content": text}], "ground_truth": 1, "data_source": "s"})
    rows.upload(run)
    launch = a_launch(
        [sampler], steps=6, rollout={"prompts_per_step": 2, "answers_per_prompt": 2, "staleness": 0}, **settings
    )
    starts = [
        Start(island="trainer", nodes=["t"]),
        Start(island=sampler, nodes=[sampler], fault=Fault(node=sampler, what=text, kind="crash")),
    ]
    for entry in (launch.model_copy(update={"data": rows.dataset}), *starts):
        Journal(run).append(lambda _, entry=entry: entry)
    journal, cut = FencedJournal(run, "trainer", 1), BlockLayout(Source.open(model).quantized_layout("w4a8"))
    collector = SampleCollector(journal, ModelLimits(48, None, {}), {}, None)
    shard = shard_name(launch.islands[1].sampler_name(sampler), 2)
    for step in range(6):
        digest = _publish(journal, cut, step)
        collector.poll()
        for prompt in journal.state.open:
            answers = [
                an_answer(reward=reward, release=step).model_copy(update={"text": text}) for reward in (0, step + 1)
            ]
            run.store.put(
                run.sample_key(shard, prompt),
                Group(prompt=prompt, prompt_tokens=[1], answers=answers, release_digest=digest).encode(),
            )
        collector.poll()
        _, groups = collector.next_step()
        write_metrics(
            run,
            step + 1,
            describe(groups, step + 1) | {"timing_s/step": 2.0, "timing_s/gen": 1.0, "rollout_corr/kl": 0.01},
        )
        journal.append(lambda _, step=step: Trained(step=step + 1))
    return run
