"""Every Python name of an earlier release that has changed, with the name that it has today."""

MODULES: dict[str, str] = {
    "yeto.agent.child": "yeto.agent.worker_process",
    "yeto.agent.policy": "yeto.agent.restart_policy",
    "yeto.cli.following": "yeto.cli.watch",
    "yeto.cli.start": "yeto.cli.init",
    "yeto.exchange.advantages": "yeto.algorithms.advantages",
    "yeto.exchange.census": "yeto.exchange.parameter_shapes",
    "yeto.exchange.releases.cutting": "yeto.exchange.releases.blocks",
    "yeto.exchange.releases.following": "yeto.exchange.releases.requantizer",
    "yeto.plan.fitting": "yeto.plan.memory_fit",
    "yeto.plan.specimen": "yeto.plan.tiny_model",
    "yeto.pool.errands": "yeto.pool.node_calls",
    "yeto.pool.islands": "yeto.pool.island_checks",
    "yeto.pool.survey": "yeto.pool.pool_state",
    "yeto.quant.families": "yeto.families",
    "yeto.sampler.fleet": "yeto.sampler.replica_pool",
    "yeto.sampler.following": "yeto.sampler.weight_updater",
    "yeto.sampler.pictured": "yeto.sampler.image_prompt",
    "yeto.sampler.spanning": "yeto.sampler.multi_node",
    "yeto.sampler.validating": "yeto.sampler.validation",
    "yeto.tasks.preparing": "yeto.tasks.preprocess",
    "yeto.tasks.trial": "yeto.tasks.smoke_test",
    "yeto.trainer.batching": "yeto.trainer.packing",
    "yeto.trainer.correction": "yeto.algorithms.correction",
    "yeto.trainer.feeder": "yeto.trainer.sample_collector",
    "yeto.trainer.figures": "yeto.trainer.metrics",
    "yeto.trainer.losses": "yeto.algorithms.losses",
    "yeto.trainer.orders": "yeto.trainer.coordinator",
    "yeto.trainer.pixels": "yeto.trainer.images",
    "yeto.trainer.tally": "yeto.trainer.metric_reducer",
}

NAMES: dict[str, dict[str, str]] = {
    "yeto.agent.readiness": {"Questions": "ReadinessRequest", "Answers": "ReadinessReport"},
    "yeto.agent.restart_policy": {"Seen": "Observations"},
    "yeto.agent.worker_process": {"Child": "WorkerProcess"},
    "yeto.config.inventory_file": {"Share": "CardShare"},
    "yeto.exchange.checkpoints": {"Place": "CheckpointPosition", "Piece": "CheckpointFile"},
    "yeto.exchange.parameter_shapes": {"Census": "ParameterShapes", "take_census": "read_parameter_shapes"},
    "yeto.exchange.releases.blocks": {"Cut": "BlockLayout"},
    "yeto.exchange.releases.mirror": {"Copy": "LocalRelease"},
    "yeto.exchange.releases.publishing": {"Share": "RankUpload"},
    "yeto.exchange.releases.requantizer": {"Follower": "Requantizer"},
    "yeto.families": {"Family": "FamilyLayout"},
    "yeto.plan.replicas": {"Shape": "ReplicaShape"},
    "yeto.pool.probing": {"Probe": "NodeInfo"},
    "yeto.pool.ssh": {"Dialer": "SshConnector"},
    "yeto.report.listing": {"Listed": "RunSummary"},
    "yeto.sampler.replica_pool": {"Fleet": "ReplicaPool"},
    "yeto.sampler.rollout": {"Workshop": "RolloutContext"},
    "yeto.sampler.weight_updater": {"Follower": "WeightUpdater"},
    "yeto.tasks.lengths": {"Ruler": "TokenCounter"},
    "yeto.tasks.tools": {"Toolbox": "ToolRunner"},
    "yeto.trainer.coordinator": {"Director": "Coordinator", "Order": "TrainerCommand"},
    "yeto.trainer.metric_reducer": {"Tally": "MetricReducer"},
    "yeto.trainer.network": {"Network": "ShardedModel"},
    "yeto.trainer.packing": {"Tree": "PackedGroup", "plant": "pack_groups", "deal": "assign_micro_batches"},
    "yeto.trainer.publisher": {"Occasion": "ReleaseRequest"},
    "yeto.trainer.sample_collector": {"Feeder": "SampleCollector"},
    "yeto.trainer.step": {"Stepper": "StepRunner"},
}
"""By today's module. A name that has moved to another module is given as `module:name`."""

MEMBERS: dict[str, dict[str, str]] = {
    "yeto.exchange.assignment:WorkerContext": {"tick": "report_progress"},
    "yeto.sampler.replica:Replica": {"take": "load_release"},
    "yeto.trainer.step:StepRunner": {"take": "run", "tick": "report_progress"},
}
"""Methods and attributes, by today's class."""

ARGUMENTS: dict[str, dict[str, str]] = {
    "yeto.trainer.step:StepRunner": {"tick": "report_progress"},
}
"""Keyword arguments, by today's function, method or class."""

# While the packages are being rewritten, each has its entries in a file of its own beside this one.
import importlib, pkgutil, os  # noqa

for _part in pkgutil.iter_modules([os.path.dirname(__file__)]):
    if _part.name.startswith("part_"):
        _module = importlib.import_module(f"yeto.aliases.{_part.name}")
        MODULES.update(_module.MODULES)
        for _table, _entries in ((NAMES, _module.NAMES), (MEMBERS, _module.MEMBERS), (ARGUMENTS, _module.ARGUMENTS)):
            for _key, _renames in _entries.items():
                _table.setdefault(_key, {}).update(_renames)
