"""A part: what the rehearsal expects of a timed step."""

from tools.card_report.cases import CPU_WORK, WORK
from tools.card_report.models import small_config, timed_config
from tools.card_report.parts import answer, node_of, own_arguments
from tools.card_report.yeto_step import plan_of

if __name__ == "__main__":
    scratch, folder, (kind, format) = own_arguments()
    on_cpu = node_of(scratch)["family"] == "cpu"
    config = small_config(kind) if on_cpu else timed_config(kind)
    plan = plan_of(scratch, folder, config, format, CPU_WORK if on_cpu else WORK[kind], rehearse=True)
    answer(ok=True, **plan["rehearsal"])
