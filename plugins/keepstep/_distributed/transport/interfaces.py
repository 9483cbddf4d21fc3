"""The network interfaces through which gloo may reach the other ranks.

Left to itself, gloo takes the address of the host's name. A cluster that is set up only for NCCL need not
have one that its other hosts can reach.
"""

import os
import socket
from typing import Any


def nccl_interface() -> str:
    """The first that NCCL_SOCKET_IFNAME selects. It lists prefixes. ^ excludes, and = means whole names."""
    setting = os.environ.get("NCCL_SOCKET_IFNAME", "").strip()
    excludes = setting.startswith("^")
    is_exact = setting.removeprefix("^").startswith("=")
    patterns = [each.strip().partition(":")[0] for each in setting.lstrip("^=").split(",") if each.strip()]
    names = [name for _, name in socket.if_nameindex()]

    def matching(pattern: str) -> list[str]:
        return [name for name in names if name == pattern or (name.startswith(pattern) and not is_exact)]

    selected = [name for pattern in patterns for name in matching(pattern)]
    if excludes:
        selected = [name for name in names if name not in selected]
    if not selected:
        raise ValueError(f"NCCL_SOCKET_IFNAME={setting!r} selects none of {', '.join(names)}")
    return selected[0]


def master_host(store: Any) -> str:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None) or os.environ.get("MASTER_ADDR") or socket.gethostname()


def address_towards(host: str) -> str:
    """This host's address on the route to another. No packet is sent."""
    family, kind, _, _, destination = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(destination)
        return str(probe.getsockname()[0])
