"""A reward's or a tool's name, and the files that must travel with it."""

import ast
from pathlib import Path

from yeto.errors import BadInput, quoted, suggestion
from yeto.tasks.built_in import BUILT_IN
from yeto.user_code import file_of

MAX_FILE_BYTES = 4 << 20


def split_function(name: str, kind: str = "reward") -> tuple[Path | None, str]:
    """Check a reward's or a tool's name. Returns its file, if it is in one, and the function's own name."""
    if ":" not in name:
        if kind == "tool" or name.lower() not in BUILT_IN:
            hint = f"Write {name}:FUNCTION." if name.endswith(".py") or kind == "tool" else suggestion(name, BUILT_IN)
            raise BadInput(f"The {kind} {quoted(name)} is not built in, and not `file.py:function`. {hint}")
        return None, name.lower()
    file = file_of(name)
    if file and not file.is_file():
        raise BadInput(f"{file}: there is no such {kind} file. Correct the job; the path is relative to the job file.")
    return file, name.rpartition(":")[2]


def function_files(file: Path) -> dict[str, bytes]:
    """The file, and the modules beside it that it imports, by their paths from its folder."""
    contents: dict[str, bytes] = {}
    queue = [file]
    while queue:
        path = queue.pop()
        name = str(path.relative_to(file.parent))
        if name in contents:
            continue
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput(f"{path}: is larger than the limit of {MAX_FILE_BYTES >> 20} MiB for a Python file.")
        contents[name] = path.read_bytes()
        for module in _imported(path, contents[name]):
            module_file = file.parent / f"{module}.py"
            package_dir = file.parent / module
            if module_file.is_file():
                queue.append(module_file)
            elif package_dir.is_dir():
                queue.extend(sorted(package_dir.rglob("*.py")))
    return contents


def _imported(path: Path, source: bytes) -> set[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line = getattr(error, "lineno", None) or 1
        cause = getattr(error, "msg", error)
        raise BadInput(f"{path}:{line}: is not valid Python: {cause}. Fix the file.") from None
    names = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    names += [
        node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.module and not node.level
    ]
    return {name.partition(".")[0] for name in names}
