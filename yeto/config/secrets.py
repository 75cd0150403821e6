"""Keeps secrets out of what yeto prints and stores."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote, quote_plus, unquote

MASK = "***"
OWN_VARIABLES = "YETO_OWN_VARIABLES"
"""On a node: the names in its `env`, with spaces between them."""
SHORTEST_SECRET = 8
"""A shorter value would be found in text that has nothing to do with it."""
_SECRET_NAME = re.compile(
    r"SECRET|PASSW|PASSPHRASE|ACCESS_?KEY|API_?KEY|PRIVATE_?KEY"
    r"|TOKEN\d*$|(^|_)(KEY|AUTH|AUTHORIZATION|COOKIE|CREDENTIALS?|PASS|BEARER)\d*$",
    re.IGNORECASE,
)
_LOOKS_LIKE_A_KEY = re.compile(r"(?=.*\d)(?=.*[A-Za-z]).{16,}")
_known: dict[str, str] = {}
"""The secrets that this process has met, in each spelling, with their names."""


def without_password(text: str) -> str:
    """Hide a URL's login in a refusal. A secret key can hold `/`, so this may hide more than the login."""
    return re.sub(r"://[^\s/@:\"]{0,256}:[^\s@\"]{0,256}@", f"://{MASK}@", text)


def without_url_logins(text: str) -> str:
    """Hide URLs' logins in any text. Only what a URL's own grammar makes a password is hidden."""
    return re.sub(r"://[^\s/@:\"\\]{0,256}:[^\s/@\"\\]{0,256}@", f"://{MASK}@", text)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name.replace("-", "_")))


def secrets_in_url(text: str) -> list[str]:
    """The passwords of the URLs in the text, and the values of their parameters with secret names."""
    if "://" not in text:
        return []
    passwords = re.findall(r"://[^\s/@:]{0,256}:([^\s/@]{1,256})@", text)
    parameters = [value for name, value in re.findall(r"[?&]([\w-]{1,64})=([^&#\s]+)", text) if is_secret_name(name)]
    return [spelling for value in (*passwords, *parameters) for spelling in (value, unquote(value))]


def is_secret(name: str, value: str) -> bool:
    return is_secret_name(name) or bool(secrets_in_url(value))


def secrets_in(variables: Mapping[str, str], own: Sequence[str] = ()) -> dict[str, str]:
    """The secrets among variables, each with its variable's name.

    In the inventory's own, which are `own` and those that OWN_VARIABLES names, whatever looks like a key counts too.
    """
    own = [*own, *variables.get(OWN_VARIABLES, "").split()]
    secrets: dict[str, str] = {}
    for name, value in variables.items():
        found = secrets_in_url(value)
        if is_secret_name(name):
            found.append(value.strip())
        if name in own and not value.startswith(("/", "~", ".")):
            found += filter(_LOOKS_LIKE_A_KEY.fullmatch, re.findall(r"[\w+-]{1,4096}", value))
        secrets |= dict.fromkeys(found, name)
    return secrets


def remember(secrets: Mapping[str, str]) -> None:
    """From now on, mask each of these values with its name, also as a URL or JSON spells it."""
    for value, name in secrets.items():
        if len(value) >= SHORTEST_SECRET:
            for spelling in (value, quote(value, safe=""), quote_plus(value), json.dumps(value)[1:-1]):
                _known.setdefault(spelling, name)


def masked(value: Any) -> Any:
    """Text or JSON, with the name in place of each secret that this process remembers."""
    if isinstance(value, dict):
        return {masked(key): masked(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(masked, value))
    if isinstance(value, str):
        for secret in sorted(_known, key=len, reverse=True):  # one may hold another
            value = value.replace(secret, f"<{_known[secret]}>")
    return value


def without_secrets(text: str) -> str:
    """Mask a log or a message. This also hides the login of any URL, which would change a model's own text."""
    return without_url_logins(masked(text))


def secrets_in_arguments(arguments: Sequence[str]) -> dict[str, str]:
    """The values of flags such as `--api-key`, each with its flag's name."""
    secrets = {}
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, has_value, value = word.partition("=")
        if flag.startswith("--") and is_secret_name(flag) and (has_value or not following.startswith("-")):
            secrets[value if has_value else following] = flag.removeprefix("--")
    return secrets


def masked_arguments(arguments: Sequence[str]) -> list[str]:
    """A command's words, without the values of its variables and of flags such as `--api-key`."""
    shown = []
    for previous, word in zip(["", *arguments], arguments, strict=False):
        flag, has_value, _ = word.partition("=")
        if previous.startswith("--") and "=" not in previous and is_secret(previous, "") and not word.startswith("-"):
            word = MASK
        elif has_value and (previous in ("-e", "--env") or is_secret(flag, "")):
            word = f"{flag}={MASK}"
        else:
            word = re.sub(r"(?s)^((?:--env[= ]|-e[= ]?)\w+=|.*?\b[A-Z][A-Z0-9_]+=).*", rf"\1{MASK}", word)
        shown.append(without_url_logins(word))
    return shown
