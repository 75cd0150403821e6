"""Files that go to a node as one zip file, named by their content."""

import functools
import hashlib
import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

import yeto
from yeto.pool.preflight.inspection import NodeInfo
from yeto.pool.remote import Remote


class Bundle:
    def __init__(self, kind: str, files: Mapping[str, bytes]) -> None:
        self.files = files
        digest = hashlib.sha256()
        for name, content in sorted(files.items()):
            digest.update(f"{name}\0{len(content)}\0".encode() + content)
        self.name = f"{kind}-{digest.hexdigest()[:20]}"

    @functools.cached_property
    def _zipped(self) -> bytes:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, content in self.files.items():
                archive.writestr(name, content)
        return buffer.getvalue()

    async def ship(self, remote: Remote, info: NodeInfo, subfolder: str | None = None) -> tuple[str, int]:
        """Send the bundle unless the node has it. Returns its folder there, and the bytes that were sent."""
        if self.name in info.deployed:
            return f"{info.work_dir}/shipped/{self.name}", 0
        name = f"{subfolder}/{self.name}" if subfolder else self.name
        await remote.call("unpack", {"name": name}, payload=self._zipped, seconds=1800)
        return f"{info.work_dir}/shipped/{name}", len(self._zipped)


@functools.cache
def own_code() -> Bundle:
    package = Path(yeto.__file__).parent
    files = (file for pattern in ("*.py", "*.yaml", "*.json") for file in package.rglob(pattern))
    return Bundle("yeto", {str(file.relative_to(package.parent)): file.read_bytes() for file in files})
