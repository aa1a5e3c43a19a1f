"""Loaded by every Python process that a test starts: refuses and logs any traffic beyond loopback."""

import ipaddress
import os
import socket
import sys


def _is_local(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host in ("localhost", socket.gethostname())


def _block_external_traffic(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname") and arguments[0]:
        host = arguments[0]
    else:
        return
    if not _is_local(host):
        with open(os.environ["NETWORK_GUARD_LOG"], "a") as log:  # noqa: PTH123
            log.write(f"{event} {host} from {sys.argv[0]}\n")
        raise OSError(f"the tests allow no traffic to {host}")


sys.addaudithook(_block_external_traffic)
