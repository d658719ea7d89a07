"""Addresses and listening sockets."""

import socket

from .errors import VlmeshError


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def reachable_host(host: str) -> str:
    """The name by which others reach a service that listens on `host`."""
    if host not in ("0.0.0.0", "::", ""):
        return host
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        return socket.gethostname()


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = (error.strerror or str(error)).split(" (while")[0]
        raise VlmeshError(f"cannot listen on {join_address(host, port)}: {reason}") from None


def free_port(host: str = "127.0.0.1") -> int:
    with listen(host, 0) as probe:
        return int(probe.getsockname()[1])
