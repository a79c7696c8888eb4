"""Where nodes listen, and whom they may call."""

import ipaddress
import socket
import sys
from contextlib import ExitStack

HOST = "127.0.0.1"


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_node_address(host: str) -> bool:
    """Whether it is the IP address of one machine. Names are left out, so that no node waits for DNS."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return not (address.is_unspecified or address.is_multicast)


def are_neighbours(host: str, peer: str) -> bool:
    """A node on loopback calls nothing beyond it, and to any other node a loopback address would mean itself."""
    return is_node_address(peer) and ipaddress.ip_address(host).is_loopback == ipaddress.ip_address(peer).is_loopback


def reserve(host: str, port: int, stack: ExitStack) -> int:
    """Bind a port without listening, so that nothing else is given it while its node is down."""
    holder = stack.enter_context(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, port))
    port = int(holder.getsockname()[1])
    if sys.platform != "linux":
        # Only Linux lets the node bind beside us.
        holder.close()
    return port
