"""The store as a node sees it. This module imports little, since `nodes check` runs it alone on every node."""

import json
import os
import sys
import time

from yeto.config.store_address import StoreAddress
from yeto.errors import BadInput, YetoError
from yeto.store.factory import COMMAND_PATIENCE, open_store

_NOTABLE_DELAY_S = 2
_LONGEST_DELAY_S = 75
"""NFS caches a folder's attributes for up to a minute."""


def late_witness(witness: str) -> str:
    """In a folder store, a key that the launcher writes just after the node has looked for it in vain."""
    return f"{witness}-late"


def check_store(address: StoreAddress, witness: str, *, times_visibility: bool = False) -> list[str]:
    """Raise if the node cannot use the store, and otherwise return the warnings about it."""
    store = open_store(address, COMMAND_PATIENCE)
    if store.get(witness) is None:
        fix = "Check its endpoint."
        if address.scheme == "file":
            fix = "Mount it at the same path on every node, or use s3:// or oss://."
        raise BadInput(f"It does not share the store {store.url}: what the launcher wrote there is not visible. {fix}")
    own_key = f"{witness}-{os.urandom(8).hex()}"
    store.get(own_key)  # without the right to list, a missing key is refused, and every poll is for one
    store.put(own_key, b"")
    store.delete(own_key)

    started = time.monotonic()
    while times_visibility and store.get(late_witness(witness)) is None:
        if time.monotonic() - started > _LONGEST_DELAY_S:
            raise BadInput(f"It does not see new files in {store.url}. Mount it with `-o lookupcache=positive`.")
        time.sleep(0.1)
    delay = time.monotonic() - started
    if delay < _NOTABLE_DELAY_S:
        return []
    return [f"It sees a new file in {store.url} only after {delay:.0f} s. Mount it with `-o lookupcache=positive`."]


if __name__ == "__main__":
    request = json.load(sys.stdin)
    try:
        address = StoreAddress.model_validate(request["store"])
        warnings = check_store(address, request["witness"], times_visibility=request["times_visibility"])
        reply: dict[str, object] = {"warnings": warnings}
    except YetoError as error:
        reply = {"problems": [["store", str(error)]]}
    print("\n" + json.dumps(reply), flush=True)
    os._exit(0)  # tearing botocore down takes a tenth of the check's time
