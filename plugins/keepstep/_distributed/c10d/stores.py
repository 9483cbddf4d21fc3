"""Finds the job's c10d store, and opens further connections to it."""

from datetime import timedelta
from typing import Protocol, cast

from torch._C._distributed_c10d import FileStore, HashStore, PrefixStore, Store, TCPStore
from torch.distributed import distributed_c10d

__all__ = [
    "BytesStore",
    "HashStore",
    "PrefixStore",
    "Store",
    "default_store",
    "is_shared",
    "new_client",
    "server_host",
]


class BytesStore(Protocol):
    """A store that is used with bytes. Torch's own annotations allow only text, and lack `append`."""

    def add(self, key: str, amount: int, /) -> int: ...
    def append(self, key: str, value: bytes, /) -> None: ...
    def check(self, keys: list[str], /) -> bool: ...
    def compare_set(self, key: str, expected: str, desired: bytes | str, /) -> bytes: ...
    def delete_key(self, key: str, /) -> bool: ...
    def get(self, key: str, /) -> bytes: ...
    def wait(self, keys: list[str], timeout: timedelta, /) -> None: ...


def default_store() -> Store:
    return distributed_c10d._get_default_store()


def _without_prefixes(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store


def is_shared(store: Store) -> bool:
    """Whether other processes are known to see the store."""
    return isinstance(_without_prefixes(store), TCPStore | FileStore)


def new_client(store: Store) -> BytesStore:
    """A client runs one call at a time, so a thread that blocks in a wait needs a connection of its own."""
    store = _without_prefixes(store)
    if isinstance(store, TCPStore):
        store = TCPStore(store.host, store.port, timeout=timedelta(seconds=60), wait_for_workers=False)
    return cast(BytesStore, store)


def server_host(store: Store) -> str:
    """The host that serves the store. It is empty for a store that has none, such as a file."""
    return getattr(_without_prefixes(store), "host", "")
