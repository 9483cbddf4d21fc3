"""The network interfaces through which gloo may reach the other ranks.

Left to itself, gloo takes the address of the host's name. In a cluster that is set up only for NCCL, the
other hosts may be unable to reach that address.
"""

import os
import socket

from keepstep._distributed.c10d.stores import Store, server_host


def nccl_interface() -> str:
    """The first interface that NCCL_SOCKET_IFNAME selects.

    The variable lists prefixes of names. A leading ^ excludes them, and a leading = makes them whole names.
    """
    setting = os.environ.get("NCCL_SOCKET_IFNAME", "").strip()
    is_exact = setting.removeprefix("^").startswith("=")
    patterns = [each.strip().partition(":")[0] for each in setting.lstrip("^=").split(",") if each.strip()]
    names = [name for _, name in socket.if_nameindex()]

    selected = []
    for pattern in patterns:
        for name in names:
            if name == pattern or (not is_exact and name.startswith(pattern)):
                selected.append(name)
    if setting.startswith("^"):
        selected = [name for name in names if name not in selected]
    if not selected:
        raise ValueError(f"NCCL_SOCKET_IFNAME={setting!r} selects none of {', '.join(names)}")
    return selected[0]


def master_host(store: Store) -> str:
    """A host that every rank can reach."""
    for host in (server_host(store), os.environ.get("MASTER_ADDR")):
        if host:
            return host
    return socket.gethostname()


def address_towards(host: str) -> str:
    """This host's address on the route to another host. Connecting a UDP socket sends no packet."""
    family, kind, _, _, destination = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as udp:
        udp.connect(destination)
        return str(udp.getsockname()[0])
