"""A model's proof without another process, since torch is imported here already."""

import functools
import json

from yeto.model_check.verdict import prove

_proven = functools.cache(lambda text: prove(json.loads(text)))


def proof_in_this_process(config, cache, code):
    return _proven(json.dumps(config))
