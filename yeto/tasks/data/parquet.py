"""The rows of a parquet file, as the JSON Lines that it was made from would give them."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from yeto.errors import BadInput
from yeto.tasks.data.tables import Records

_BATCH_BYTES = 512 << 20
_BATCH_ROWS = 1024
_MOST_VALUES = 1 << 20
"""In one row's lists."""
Restore = Callable[[Any], Any]


def _restorer(kind: Any) -> Restore | None:
    """What undoes parquet's changes to a value of that type, which is not null. None if it made none."""
    from pyarrow import types

    if types.is_struct(kind):
        return _struct_restorer(kind)
    if types.is_map(kind):
        restore_value = _or_same(_restorer(kind.item_type))
        return lambda pairs: {str(key): restore_value(value) for key, value in pairs}
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        restore = _restorer(kind.value_type)
        if restore:
            return lambda items: [None if item is None else restore(item) for item in items]
    return None


def _or_same(restore: Restore | None) -> Restore:
    return lambda value: value if restore is None or value is None else restore(value)


def _struct_restorer(fields: Any) -> Restore:
    """Parquet gives each object every key that any has, so a null is a key that was absent.

    A key that is null in every row can only have been written so.
    """
    from pyarrow import types

    restorers = {field.name: restore for field in fields if (restore := _restorer(field.type))}
    always_null = {field.name for field in fields if types.is_null(field.type)}

    def restore_struct(struct: dict[str, Any]) -> dict[str, Any]:
        present = {key: value for key, value in struct.items() if value is not None or key in always_null}
        for key in restorers.keys() & present.keys():
            present[key] = restorers[key](present[key])
        return present

    return restore_struct


def _batches(file: Any, path: Path) -> Iterator[Any]:
    """A value is stored once however many rows have it. So a batch has only as many as could all have the largest."""
    first = 1
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        columns = [group.column(column) for column in range(group.num_columns)]
        largest = max((column.total_uncompressed_size for column in columns), default=1)
        values = max((column.num_values for column in columns), default=0)
        if group.num_rows and (largest > _BATCH_BYTES * group.num_rows or values > _MOST_VALUES * group.num_rows):
            raise BadInput(f"{path}: row {first}: this row, or one soon after it, is far past the limit. Shorten it.")
        rows = min(_BATCH_ROWS, max(1, _BATCH_BYTES // max(largest, 1)))
        yield from file.iter_batches(rows, row_groups=[number], use_threads=False)
        first += group.num_rows


def read_parquet(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    name = str(path)
    number = 1
    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        restore = _struct_restorer(file.schema_arrow)
        for batch in _batches(file, path):
            for record in batch.to_pylist():
                yield f"{name}: row {number}", restore(record)
                number += 1
    except MemoryError:
        raise BadInput(
            f"{path}: row {number}: this row, or one soon after it, is far past the limit. Shorten it."
        ) from None
    except (pyarrow.ArrowException, ValueError) as error:
        raise BadInput(f"{path}: is not a valid parquet file: {error} Write it again.") from None
