"""What limits a run, and what looks wrong with its learning. Pure functions of its recent metrics."""

from collections import defaultdict
from collections.abc import Sequence

from yeto.config.sections.rollout import RolloutConfig
from yeto.exchange.journal.state import RunState
from yeto.exchange.metrics import Metrics, loss_in, mean_of
from yeto.report.stragglers import Straggler
from yeto.report.waits import code_limit, store_limit, teacher_limit

_WINDOW = 3
_IDLE = 0.25
_MANY = 0.1
HIGH_KL = 0.1


def warnings_of(recent: list[Metrics]) -> list[str]:
    """The last few steps, against the first few of `recent`."""
    if len(recent) < _WINDOW:
        return []
    warnings = []
    before = recent[:_WINDOW]
    now = recent[-_WINDOW:]
    kl = mean_of(now, "rollout_corr/kl") or 0
    earlier_kl = mean_of(before, "rollout_corr/kl") or 0
    steadier_kl = mean_of(now, "rollout_corr/k3_kl")  # over few tokens, the first estimate is mostly noise
    if kl > HIGH_KL and (steadier_kl is None or steadier_kl > HIGH_KL):
        trend = f"has risen from {earlier_kl:.3f} to" if kl > 1.5 * earlier_kl else "is"
        remedy = "Lower optimizer.lr or rollout.staleness."
        if mean_of(now, "staleness/mean") == 0:
            remedy = "No sample was stale, so their arithmetic differs. Give the samplers a wider `format`."
        warnings.append(f"The KL from sampler to trainer {trend} {kl:.3f}. {remedy}")
    entropy = mean_of(now, "actor/entropy")
    earlier = mean_of(before, "actor/entropy")
    if entropy is not None and earlier and entropy < earlier / 4 and loss_in(now[-1]) is None:
        warnings.append(
            f"The entropy has collapsed from {earlier:.2f} to {entropy:.2f}. Lower optimizer.lr, "
            "or set algorithm.entropy_bonus."
        )
    alike = mean_of(now, "reward/alike_groups") or 0
    if alike > 0.9 and "distill/kl" not in now[-1]:
        warnings.append(
            f"In {alike:.0%} of the groups all answers score alike, which teaches nothing. Check the reward, "
            "or the data's difficulty. prompts.curriculum draws such rows less often."
        )
    skipped = sum(record.get("actor/skipped") or 0 for record in now)
    if skipped:
        warnings.append(f"{skipped} recent updates were skipped, as their gradient was not finite. Lower optimizer.lr.")
    return warnings


def failure_warnings(recent: list[Metrics], rollout: RolloutConfig) -> list[str]:
    """Say so if many of the last steps' groups were dropped, or many of their answers failed or were truncated."""
    now = recent[-_WINDOW:]
    drops: dict[str, float] = defaultdict(float)
    for record in now:
        for name, count in record.items():
            if count and name.startswith("dropped/") and name != "dropped/filtered":  # those are asked for
                drops[name] += count
    trained = len(now) * rollout.prompts_per_step
    dropped = sum(drops.values())
    warnings = []
    if dropped > _MANY * (trained + dropped):
        warnings.append(
            f"{dropped / (trained + dropped):.0%} of the recent groups were dropped, and not trained on. Most count "
            f"as {max(drops, key=drops.__getitem__)}. `yeto rl logs` has the reasons."
        )
    truncated = mean_of(now, "response_length/clip_ratio") or 0
    if rollout.mask_truncated and truncated > _MANY:
        warnings.append(
            f"{truncated:.0%} of the recent answers were truncated, and rollout.mask_truncated gave them no gradient. "
            "Raise rollout.max_new_tokens."
        )
    elif truncated > 0.5 and len(now) == _WINDOW:
        warnings.append(f"{truncated:.0%} of the answers are truncated. Raise rollout.max_new_tokens.")
    answers = trained * rollout.answers_per_prompt
    failed = sum(record.get("failures/scored") or 0 for record in now)
    if failed > _MANY * answers:
        warnings.append(
            f"{failed / answers:.0%} of the recent answers made their reward, environment or harness fail, and got "
            "rollout.failure_reward. `yeto rl logs` has the reasons."
        )
    incidents = sum(record.get("failures/incidents") or 0 for record in now)
    if incidents > _MANY * answers:
        warnings.append(
            f"In {incidents / answers:.0%} of the recent episodes the harness failed or ran out of time, or a task's "
            "tests gave no reward. They were scored all the same. `yeto rl logs` has the reasons."
        )
    return warnings


def limit_sentence(
    state: RunState, recent: list[Metrics], swap_share: float, stragglers: Sequence[Straggler] = ()
) -> str | None:
    """What keeps the run from going faster, with the evidence and the remedy."""
    recent = [record for record in recent if record.get("step") != 1]  # it also waits for the engines to start
    seconds, trainer_idle, sampler_idle = (
        mean_of(recent, name) for name in ("timing_s/step", "idle/trainer", "idle/sampler")
    )
    if state.end or not seconds or trainer_idle is None or sampler_idle is None:
        return None
    if (mean_of(recent, "timing_s/publish") or 0) > 0.8 * seconds:
        return "Publishing limits the run: a release takes a whole step. Raise release.every, or use a nearer store."
    outside_engines = teacher_limit(recent) or store_limit(recent, len(state.samplers())) or code_limit(recent)
    if trainer_idle > _IDLE and outside_engines:
        return outside_engines
    if state.spec.takes_turns:
        return f"The shared cards train for {1 - trainer_idle:.0%} of a step, and sample or change hands for the rest."
    if trainer_idle > _IDLE and swap_share > _IDLE:
        return (
            f"Changing weights limits the run: it takes {swap_share:.0%} of the samplers' time. "
            "Raise rollout.max_age or release.every."
        )
    if trainer_idle > _IDLE and sampler_idle > _IDLE:
        return (
            f"The two sides alternate: the trainer idles {trainer_idle:.0%} and the samplers {sampler_idle:.0%}. "
            "Raise rollout.staleness."
        )
    busy_side = "sampling" if trainer_idle > _IDLE else "training"
    straggler = next((straggler for straggler in stragglers if straggler.side == busy_side), None)
    if straggler:
        return f"{busy_side.capitalize()} limits the run, and the {straggler.name} holds it back."
    if max(trainer_idle, sampler_idle) <= _IDLE:
        return "Sampling and training are in balance. To go faster, add nodes to both."
    return _nodes_to_move(state, trainer_idle, sampler_idle)


def _nodes_to_move(state: RunState, trainer_idle: float, sampler_idle: float) -> str:
    training = len(state.nodes_of(state.spec.trainer.name))
    sampling = sum(len(state.nodes_of(island.name)) for island in state.spec.islands if island.role == "sampler")
    training_work = training * (1 - trainer_idle)
    all_work = training_work + sampling * (1 - sampler_idle)
    ideal_trainers = round((training + sampling) * training_work / (all_work or 1))
    moves = abs(training - min(max(ideal_trainers, 1), training + sampling - 1))
    if trainer_idle > _IDLE:
        slow = "sampling"
        evidence = f"the trainer idles {trainer_idle:.0%}"
    else:
        slow = "training"
        evidence = f"the samplers idle {sampler_idle:.0%}"
    fix = f"Move {moves} node{'s' * (moves > 1)} to {slow}." if moves else f"Add a node for {slow}."
    return f"{slow.capitalize()} limits the run: {evidence}. {fix} `yeto rl plan --run` tries each split."
