"""What one node of a Slurm job gives its programs: their GPUs or cores, its address, and their compile caches."""

import os
import socket
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

import psutil

from megatron_alive.base.errors import UserError
from megatron_alive.launch.cluster import Cluster
from megatron_alive.process.machine import Environment, visible_gpus
from megatron_alive.process.placement import LOOPBACK, Placement, Process

COMPILE_CACHES = (
    "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH", "VLLM_CACHE_ROOT",
    "FLASHINFER_WORKSPACE_BASE",
)  # fmt: skip
ROUTES = Path("/proc/net/route")
DEFAULT_DESTINATION = "00000000"  # 0.0.0.0, as that file writes it


class Address(NamedTuple):
    interface: str
    ip: str


def own_processes(placement: Placement, node: int, shared: Environment) -> list[Process]:
    """Returns this node's servers and trainers, each with what to add to its environment."""
    gpus = visible_gpus() if placement.sharing.on_gpu else []
    needed = max(process.slots.stop for process in placement.on_node(node))
    if placement.sharing.on_gpu and len(gpus) < needed:
        raise UserError(f"{socket.gethostname()} shows {len(gpus)} GPU(s), not {needed}. Check the cluster file.")
    return placement.with_environments(node, gpus, shared)


def is_set_by_user(name: str, cluster: Cluster) -> bool:
    """Tells whether the cluster file sets this variable, so that the job must leave it as it is."""
    return name in cluster.environment or f"ALIVE_SETUP_{name}" in os.environ  # shell/setup.sh makes such copies.


def compile_caches(cluster: Cluster) -> dict[str, str]:
    """Returns variables that put the compile caches on the node's own disk, where a requeued job finds them again."""
    user = os.environ.get("SLURM_JOB_UID", os.getuid())  # In a pyxis container every user may appear as root.
    private = Path(cluster.node_cache, f"megatron-alive-{user}")
    private.mkdir(mode=0o700, parents=True, exist_ok=True)
    if private.lstat().st_uid != os.getuid():  # What lies there is run as code, so it must be ours.
        raise UserError(f"{private} on {socket.gethostname()} belongs to another user. Choose another node_cache.")
    folder = private / os.environ["SLURMD_NODENAME"]  # in case node_cache is on a shared disk after all
    return {name: str(folder / name.lower()) for name in COMPILE_CACHES if not is_set_by_user(name, cluster)}


def network(cluster: Cluster, nodes: int) -> Address:
    """Returns the interface and the address by which the job's other nodes reach this one."""
    if nodes == 1:
        return Address("lo", LOOPBACK)
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    addresses = _ipv4_addresses()
    # Slurm started this job over some network. If loopback is the only one, all the nodes are this machine.
    if up - {"lo"}:
        addresses = [address for address in addresses if not ip_address(address.ip).is_loopback]
    interfaces = list(dict.fromkeys(address.interface for address in addresses))
    choices = f"These have an address that other nodes can reach: {', '.join(interfaces) or 'none'}."
    if cluster.interface:
        if cluster.interface not in interfaces:
            raise UserError(f"The interface {cluster.interface!r} cannot join a job's nodes by IPv4. {choices}")
        return next(address for address in addresses if address.interface == cluster.interface)

    host_ip = _resolved_name()
    if guessed := _guess_address([address for address in addresses if address.interface in up], host_ip):
        return guessed
    raise UserError(
        f"{socket.gethostname()} resolves to {host_ip or 'nothing'}, where the job's other nodes cannot reach it. "
        f"Set `interface` in the cluster file. {choices}"
    )


def _ipv4_addresses() -> list[Address]:
    return [
        Address(interface, entry.address)
        for interface, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    ]


def _guess_address(usable: list[Address], host_ip: str | None) -> Address | None:
    """Prefers the address of the host's name, then that of the default route, then that of a sole interface.

    The name alone is not enough, since Debian and Ubuntu resolve a host's own name to 127.0.1.1.
    """
    by_name = [address for address in usable if address.ip == host_ip]
    by_route = [address for address in usable if address.interface in _default_routes()]
    if by_name:
        return by_name[0]
    if by_route:
        return by_route[0]
    if len({address.interface for address in usable}) == 1:
        return usable[0]
    return None


def network_environment(cluster: Cluster, interface: str) -> dict[str, str]:
    """Returns variables that tell gloo and NCCL which interface to use.

    gloo would otherwise take the address of the host's name. NCCL finds a fast network itself, so it is told only
    when the cluster file names an interface, or the job has only loopback.
    """
    environment = {"GLOO_SOCKET_IFNAME": interface}
    if cluster.interface or interface == "lo":
        environment["NCCL_SOCKET_IFNAME"] = interface
    return {name: value for name, value in environment.items() if not is_set_by_user(name, cluster)}


def _resolved_name() -> str | None:
    try:
        return socket.gethostbyname(socket.gethostname())
    except socket.gaierror:
        return None


def _default_routes() -> list[str]:
    """Returns the interfaces that have a default route."""
    rows = (line.split() for line in ROUTES.read_text().splitlines())
    return [name for name, destination, *_ in rows if destination == DEFAULT_DESTINATION]
