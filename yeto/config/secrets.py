"""Keeps a password that was typed into a URL out of what yeto prints."""

import re


def without_password(text: str) -> str:
    return re.sub(r"://[^\s/@:\"]{0,256}:[^\s@\"]{0,256}@", "://***@", text)
