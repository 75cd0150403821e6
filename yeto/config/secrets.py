"""Keeps secrets out of what yeto prints and stores."""

import re
from collections.abc import Mapping, Sequence

MASK = "***"
_SECRET_NAME = re.compile(r"SECRET|TOKEN\d*$|PASSW|ACCESS_KEY|API_?KEY|_KEY\d*$", re.IGNORECASE)
_SHORTEST_SECRET = 8
"""A shorter value would be found in text that has nothing to do with it."""


def without_password(text: str) -> str:
    """For a refusal, which may quote a mistyped URL. A secret key can hold `/`, so this may hide more than one."""
    return re.sub(r"://[^\s/@:\"]{0,256}:[^\s@\"]{0,256}@", f"://{MASK}@", text)


def without_url_logins(text: str) -> str:
    """For any other text. Only what a URL's own grammar makes a password is hidden."""
    return re.sub(r"://[^\s/@:\"\\]{0,256}:[^\s/@\"\\]{0,256}@", f"://{MASK}@", text)


def is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name.replace("-", "_"))) or without_url_logins(value) != value


def without_secrets(text: str, variables: Mapping[str, str]) -> str:
    """With the values of the secret ones among `variables` replaced by their names."""
    for name, value in variables.items():
        if len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(name):
            text = text.replace(value, f"<{name}>")
    return without_url_logins(text)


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
