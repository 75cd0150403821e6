"""Checkpoints on ModelScope, through its HTTP API, so that a node needs no package for it."""

import fnmatch
import hashlib
import http.client
import json
import os
import re
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from yeto.atomic import replacing
from yeto.errors import BadInput, quoted

NAME = re.compile(r"modelscope:(?://)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w./-]*))?", re.I | re.ASCII)
_SILENCE_S = 30
_TRIES = 3


class _File(NamedTuple):
    path: str
    sha256: str


def endpoint() -> str:
    return os.environ.get("MODELSCOPE_ENDPOINT", "https://modelscope.cn").rstrip("/")


def default_cache() -> Path:
    return Path(os.environ.get("MODELSCOPE_CACHE") or Path.home() / ".cache/modelscope") / "yeto"


def _open(repo: str, route: str, **query: str) -> Any:
    request = urllib.request.Request(f"{endpoint()}/api/v1/models/{repo}/{route}?{urlencode(query)}")
    token = os.environ.get("MODELSCOPE_API_TOKEN")
    if token:  # not for the host that a large file is redirected to
        request.add_unredirected_header("Cookie", f"m_session_id={token}")
    return urllib.request.urlopen(request, timeout=_SILENCE_S)


def _listing(repo: str, revision: str) -> list[_File]:
    with _open(repo, "repo/files", Revision=revision, Recursive="True") as reply:
        entries = json.load(reply)["Data"]["Files"]
    files = sorted(_File(entry["Path"], entry["Sha256"]) for entry in entries if entry["Type"] != "tree")
    if any({"", ".", ".."} & set(file.path.split("/")) for file in files):
        raise ValueError("it lists a file outside the model's folder")
    return files


def _matching(files: list[_File], patterns: Sequence[str], unwanted: Sequence[str]) -> list[_File]:
    def matches(file: _File, choices: Sequence[str]) -> bool:
        return any(fnmatch.fnmatchcase(file.path, pattern) for pattern in choices)

    return [file for file in files if matches(file, patterns) and not matches(file, unwanted)]


def _download(repo: str, revision: str, file: _File, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with replacing(path) as scratch:
        with _open(repo, "repo", Revision=revision, FilePath=file.path) as reply, scratch.open("wb") as output:
            while chunk := reply.read(1 << 20):
                digest.update(chunk)
                output.write(chunk)
        if digest.hexdigest() != file.sha256:
            raise OSError(f"{file.path} does not match its digest")


class Repository:
    """A branch may move, so a model is pinned by the digests of its files, and its folder is named after them."""

    def __init__(self, name: str, cache: Path, model_files: Sequence[str], unwanted: Sequence[str]) -> None:
        parts = NAME.fullmatch(name)
        assert parts
        self._name = name
        self._repo = parts["repo"]
        self._revision = parts["revision"] or "master"
        self._folder = cache / self._repo
        self._model_files = model_files
        self._unwanted = unwanted

    def fetch(self, identity: str | None, wanted: Sequence[str], *, offline: bool) -> Path:
        try:
            identity, files = self._pinned(identity, offline)
            folder = self._folder / identity
            missing = [file for file in _matching(files, wanted, ()) if not (folder / file.path).exists()]
            if missing and offline:
                raise OSError(f"{missing[0].path} is not in the cache")
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda file: self._download(file, folder), missing))
            return folder
        except (OSError, http.client.HTTPException, ValueError, KeyError, TypeError) as error:
            raise BadInput(
                f"ModelScope did not give the model {quoted(self._name)}: {error}. Check the name and the network, "
                "or set MODELSCOPE_ENDPOINT, or MODELSCOPE_API_TOKEN for a private model."
            ) from None

    def _download(self, file: _File, folder: Path) -> None:
        for tries_left in reversed(range(_TRIES)):
            try:
                return _download(self._repo, self._revision, file, folder / file.path)
            except (OSError, http.client.HTTPException):
                if not tries_left:
                    raise

    def _pinned(self, identity: str | None, offline: bool) -> tuple[str, list[_File]]:
        """The cached listing serves if it is the pinned one, or if the hub cannot be reached."""
        note = self._folder / f"listing-1-{quote(self._revision, safe='')}.json"
        cached = [_File(*file) for file in json.loads(note.read_text())] if note.exists() else []
        files = cached
        if not offline and _identity(cached) != identity:
            try:
                files = _matching(_listing(self._repo, self._revision), self._model_files, self._unwanted)
            except OSError:
                if not cached:
                    raise
        if not files:
            raise OSError("it has none of a model's files")
        if identity not in (None, _identity(files)):
            raise OSError(f"its files at {self._revision} have changed since the launch began")
        if files != cached:
            self._folder.mkdir(parents=True, exist_ok=True)
            with replacing(note) as scratch:
                scratch.write_text(json.dumps(files))
        return _identity(files), files


def _identity(files: list[_File]) -> str:
    return hashlib.sha256(json.dumps(files).encode()).hexdigest()[:40]
