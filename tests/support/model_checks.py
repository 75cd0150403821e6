"""A model check without another process, since torch is imported here already."""

import functools
import json

from yeto.model_check.verdict import check_config

_checked = functools.cache(lambda text: check_config(json.loads(text)))


def check_in_this_process(config, cache, code):
    return _checked(json.dumps(config))
