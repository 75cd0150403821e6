"""A bucket's keys, from an owner-only file or from the environment, and from nowhere else."""

import json
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path

from yeto.config.text import read_text
from yeto.errors import BadInput

_AWS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
KEY_VARIABLES = {
    "s3": [_AWS],
    "oss": [
        ("OSS_ACCESS_KEY_ID", "OSS_ACCESS_KEY_SECRET", "OSS_SESSION_TOKEN"),
        ("ALIBABA_CLOUD_ACCESS_KEY_ID", "ALIBABA_CLOUD_ACCESS_KEY_SECRET", "ALIBABA_CLOUD_SECURITY_TOKEN"),
    ],
}
# With case and underscores ignored, these also cover what the AWS and Alibaba token services print.
_FILE_KEYS = (("accesskeyid",), ("secretaccesskey", "accesskeysecret"), ("sessiontoken", "securitytoken"))


@dataclass(frozen=True)
class Credentials:
    access_key_id: str = field(repr=False)
    secret_access_key: str = field(repr=False)
    session_token: str | None = field(default=None, repr=False)


def load_credentials(kind: str, file: str | None) -> Credentials:
    if file:
        return _from_file(Path(file).expanduser())
    for key, secret, token in KEY_VARIABLES[kind]:
        if os.environ.get(key) and os.environ.get(secret):
            return Credentials(os.environ[key].strip(), os.environ[secret].strip(), os.environ.get(token) or None)
    key, secret, _ = KEY_VARIABLES[kind][0]
    raise BadInput(f"The {kind}:// store has no credentials. Set {key} and {secret}, or give `credentials_file`.")


def _from_file(path: Path) -> Credentials:
    text = read_text(path, 1)
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & 0o077:
        raise BadInput(f"{path}: others can read this credentials file (mode {mode:o}). Run: chmod 600 {path}")
    try:
        content = json.loads(text)
        content = content.get("Credentials", content)
        fields = {key.lower().replace("_", "").removeprefix("aws"): value for key, value in content.items()}
    except (ValueError, AttributeError, RecursionError):
        fields = {}
    key, secret, token = (next((fields[name] for name in names if fields.get(name)), None) for names in _FILE_KEYS)
    if not isinstance(key, str) or not isinstance(secret, str) or not isinstance(token, str | None):
        raise BadInput(f'{path}: must be JSON with "access_key_id", "secret_access_key" and maybe "session_token".')
    return Credentials(key.strip(), secret.strip(), token)
