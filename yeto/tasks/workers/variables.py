"""The environment variables of users' code. A model may run commands there, and print whatever they hold."""

import os
from collections.abc import Mapping

from yeto.config.secret_options import OPTIONS_VARIABLE
from yeto.config.secrets import OWN_VARIABLES
from yeto.store.credentials import KEY_VARIABLES, PROFILE_SETTINGS, PROFILE_VARIABLE, RENEWED_KEYS_VARIABLE

HUB_TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "MODELSCOPE_API_TOKEN")
_WAYS_TO_STORE_KEYS = (
    *(name for kind in KEY_VARIABLES.values() for names in kind for name in names),
    *PROFILE_SETTINGS.values(),
    PROFILE_VARIABLE,
    RENEWED_KEYS_VARIABLE,
    "AWS_SECURITY_TOKEN",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
)


def users_variables(added: Mapping[str, str]) -> dict[str, str]:
    """Ours and `added`, without the store's keys and the hubs' tokens unless the node's `env` names them."""
    own = os.environ.get(OWN_VARIABLES, "").split()
    withheld = {*_WAYS_TO_STORE_KEYS, *HUB_TOKENS, OPTIONS_VARIABLE}.difference(own)
    return {name: value for name, value in os.environ.items() if name not in withheld} | dict(added)
