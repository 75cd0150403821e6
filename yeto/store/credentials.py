"""A bucket's keys, and where new ones come from once they expire."""

import contextlib
import json
import os
import stat
import subprocess
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from yeto.config.files.text import read_text
from yeto.config.secrets import remember
from yeto.config.store_address import StoreAccess
from yeto.errors import BadInput, last_lines

_AWS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
KEY_VARIABLES = {
    "s3": [_AWS],
    "oss": [
        ("OSS_ACCESS_KEY_ID", "OSS_ACCESS_KEY_SECRET", "OSS_SESSION_TOKEN"),
        ("ALIBABA_CLOUD_ACCESS_KEY_ID", "ALIBABA_CLOUD_ACCESS_KEY_SECRET", "ALIBABA_CLOUD_SECURITY_TOKEN"),
    ],
}
RENEWED_KEYS_VARIABLE = "YETO_RL_STORE_RENEWED_KEYS"
"""On a node: the file in which a following launcher leaves newer keys."""
PROFILE_VARIABLE = "YETO_RL_STORE_PROFILE"
"""On a node: the launcher's AWS profile, as JSON. A node that has it too can renew its keys alone."""
PROFILE_SETTINGS = {
    "profile": "AWS_PROFILE",
    "config_file": "AWS_CONFIG_FILE",
    "credentials_file": "AWS_SHARED_CREDENTIALS_FILE",
}

# With case and underscores ignored, these also cover what the AWS and Alibaba token services print.
_FILE_KEYS = (("accesskeyid",), ("secretaccesskey", "accesskeysecret"), ("sessiontoken", "securitytoken"))
_KEYS_FORM = 'JSON with "access_key_id", "secret_access_key" and maybe "session_token"'
_COMMAND_S = 60
_RENEW_EARLY_S = 300
_LEAST_REST_S = 2.0
"""Between two looks for new keys, so that many refused threads do not each run a command."""


@dataclass(frozen=True)
class Credentials:
    access_key_id: str = field(repr=False)
    secret_access_key: str = field(repr=False)
    session_token: str | None = field(default=None, repr=False)
    expires: float | None = field(default=None, compare=False)
    """In seconds since the epoch, if their source says."""

    def __post_init__(self) -> None:
        remember(dict.fromkeys([self.access_key_id, self.secret_access_key, self.session_token or ""], "STORE_KEY"))


def load_credentials(kind: str, file: str | None) -> Credentials:
    return load_keys(kind, StoreAccess(credentials_file=file))


def load_keys(kind: str, access: StoreAccess) -> Credentials:
    if access.credentials_command:
        return _from_command(access.credentials_command)
    if access.credentials_file:
        return _from_file(Path(access.credentials_file).expanduser())
    keys = environment_keys(kind)
    if not keys and kind == "s3":
        keys = _from_chain({}, instance_role=bool(access.instance_role))
    if keys:
        return keys
    key, secret, _ = KEY_VARIABLES[kind][0]
    profile = ", name a profile in AWS_PROFILE" if kind == "s3" else ""
    raise BadInput(
        f"The {kind}:// store has no credentials. Set {key} and {secret}{profile}, "
        "or give `credentials_file` or `credentials_command`."
    )


def environment_keys(kind: str) -> Credentials | None:
    for key, secret, token in KEY_VARIABLES[kind]:
        if os.environ.get(key) and os.environ.get(secret):
            return Credentials(os.environ[key].strip(), os.environ[secret].strip(), os.environ.get(token) or None)
    return None


def credential_chain(settings: dict[str, str], *, instance_role: bool) -> Any:
    """boto3's own, without the environment's keys. Asking for a role where there is none would wait for nothing."""
    import botocore.session

    session = botocore.session.get_session()
    for name, value in settings.items():
        session.set_config_variable(name, value)
    chain = session.get_component("credential_provider")
    chain.remove("env")
    if not instance_role:
        chain.remove("iam-role")
    return chain


def _from_chain(settings: dict[str, str], *, instance_role: bool) -> Credentials | None:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        source = credential_chain(settings, instance_role=instance_role).load_credentials()
        keys = source.get_frozen_credentials() if source else None
    except (BotoCoreError, ClientError, OSError, ValueError, RuntimeError) as error:
        raise BadInput(
            f"The AWS profile gives no credentials: {last_lines(str(error), 2)} "
            "Check it with `aws sts get-caller-identity`, or run `aws sso login`."
        ) from None
    if not keys:
        return None
    expiry = getattr(source, "_expiry_time", None)
    return Credentials(keys.access_key, keys.secret_key, keys.token, expiry.timestamp() if expiry else None)


def _from_file(path: Path) -> Credentials:
    text = read_text(path, 1)
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & 0o077:
        raise BadInput(f"{path}: others can read this credentials file (mode {mode:o}). Run: chmod 600 {path}")
    return _parse(text, f"{path}: must be {_KEYS_FORM}.")


def _from_command(command: str) -> Credentials:
    try:
        result = subprocess.run(
            ["sh", "-c", 'eval "$YETO_COMMAND"'],  # as an argument it would show in process lists, with any secret
            env=os.environ | {"YETO_COMMAND": command},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_COMMAND_S,
        )
    except subprocess.TimeoutExpired:
        raise BadInput(f"The store's `credentials_command` took over {_COMMAND_S} s. Try it by hand.") from None
    if result.returncode:
        raise BadInput(
            f"The store's `credentials_command` failed with status {result.returncode}: "
            f"{last_lines(result.stderr, 2)} Try it by hand on this machine."
        )
    return _parse(result.stdout, f"The store's `credentials_command` must print {_KEYS_FORM}.")


def _parse(text: str, refusal: str) -> Credentials:
    try:
        content = json.loads(text)
        content = content.get("Credentials", content)
        fields = {key.lower().replace("_", "").removeprefix("aws"): value for key, value in content.items()}
    except (ValueError, AttributeError, RecursionError):
        fields = {}
    key, secret, token = (next((fields[name] for name in names if fields.get(name)), None) for names in _FILE_KEYS)
    if not isinstance(key, str) or not isinstance(secret, str) or not isinstance(token, str | None):
        raise BadInput(refusal)
    return Credentials(key.strip(), secret.strip(), token, _timestamp(fields.get("expiration")))


def _timestamp(written: object) -> float | None:
    try:
        moment = datetime.fromisoformat(str(written).replace("Z", "+00:00"))
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()


class KeySource:
    """The keys in use. They are replaced shortly before they expire, and after a refusal."""

    def __init__(self, kind: str, access: StoreAccess) -> None:
        self._kind = kind
        self._access = access
        self._keys: Credentials | None = None
        self._renew_at = float("inf")
        self._looked_at = float("-inf")
        self._lock = threading.Lock()

    def current(self) -> Credentials:
        with self._lock:
            if self._keys is None:
                self._use(next(self._candidates(), None) or load_keys(self._kind, self._access))
            elif time.time() > self._renew_at:
                self._renew()
            assert self._keys
            return self._keys

    def renewed(self, refused: Credentials) -> bool:
        """Whether there are other keys to try than those `refused`."""
        with self._lock:
            is_cheap = bool(self._access.credentials_file)
            if self._keys == refused and (is_cheap or time.monotonic() - self._looked_at > _LEAST_REST_S):
                self._renew()
            return self._keys != refused

    def _renew(self) -> None:
        """A source that fails, such as a file that is half rewritten, leaves the old keys in use."""
        assert self._keys
        self._use(next((keys for keys in self._candidates() if keys != self._keys), self._keys))
        self._looked_at = time.monotonic()

    def _use(self, keys: Credentials) -> None:
        self._keys = keys
        now = time.time()
        if keys.expires is None:
            self._renew_at = float("inf")
        else:
            left = keys.expires - now
            self._renew_at = now + max(left - _RENEW_EARLY_S, left / 2, _LEAST_REST_S)

    def _candidates(self) -> Iterator[Credentials]:
        """The likeliest to be new come first."""
        if os.environ.get(RENEWED_KEYS_VARIABLE):
            with contextlib.suppress(BadInput, OSError):
                yield _from_file(Path(os.environ[RENEWED_KEYS_VARIABLE]))
        if self._keys is None:
            return
        if os.environ.get(PROFILE_VARIABLE):
            with contextlib.suppress(BadInput):
                from_profile = _from_chain(json.loads(os.environ[PROFILE_VARIABLE]), instance_role=False)
                if from_profile:
                    yield from_profile
        with contextlib.suppress(BadInput, OSError):
            yield load_keys(self._kind, self._access)
