"""`python -m yeto.trainer.rehearsal`: a RehearsalRequest on stdin, and the Rehearsal on stdout's last line."""

import sys

from yeto.exchange.models.rehearsals import RehearsalRequest
from yeto.processes import die_with_parent, quick_imports

if __name__ == "__main__":
    die_with_parent()
    with quick_imports():
        from yeto.trainer.rehearsal.step import rehearse

    print("\n" + rehearse(RehearsalRequest.model_validate_json(sys.stdin.read())).model_dump_json())
