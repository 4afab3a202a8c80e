"""How well one stream fills a link with a long round trip, beside one bare TCP connection.

The worker's own session code pushes a model to a real server, and pulls it. A time runs from the
request to the end of the answer, so it includes one round trip. The link rests before each
transfer, as it does while a worker computes.

Needs root, and Debian's `iproute2`, `procps`, `vde-switch` and `vde-wirefilter`.

    python benchmarks/round_trips.py [--megabits 20 100] [--round-trip 100] [--megabytes 7.4]
"""

import argparse
import multiprocessing
import socket
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.pool import Pool

import contestant
import layouts
import links
from light_worker import LightWorker, submit
from transfer import receive

import rainband

LINKS = {20: links.TWENTY_MEGABIT, 100: links.HUNDRED_MEGABIT}
TARGET_SHARE_OF_TCP = 0.9
_REST_SECONDS = 0.5
_MOST_SECONDS = 900
_PORT = 7499


def serve_bare_tcp(address: str, size: int) -> None:
    memory = memoryview(bytearray(size))
    with socket.create_server((address, _PORT)) as listener, listener.accept()[0] as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while request := connection.recv(1):
            if request == b">":
                receive(connection, memory)
            connection.sendall(b"." if request == b">" else memory)


def bare_tcp(address: str, size: int) -> dict[str, Callable[[], object]]:
    connection, memory = socket.create_connection((address, _PORT)), memoryview(bytearray(size))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return {
        "push": lambda: (connection.sendall(b">" + memory), connection.recv(1)),
        "pull": lambda: (connection.sendall(b"<"), receive(connection, memory)),
    }


def time_transfers(
    address: str, token: str, server: str, size: int, repeats: int
) -> dict[str, tuple[list[float], list[float]]]:
    """On the worker's host. By direction, the seconds of Rainband and of bare TCP."""
    sys.stdout = sys.stderr  # the worker logs there, which would break the table
    with rainband.Client(address, token=token, insecure=True) as client:
        worker = LightWorker(address, token, "light", size // 4)
        submit(client, mode="downpour", transport="network")
        worker.join()
    tcp = bare_tcp(server, size)
    seconds = {direction: ([], []) for direction in tcp}
    for _ in range(repeats):
        for direction, own in (("push", worker.push), ("pull", worker.pull)):
            for transfer, times in zip((own, tcp[direction]), seconds[direction], strict=True):
                time.sleep(_REST_SECONDS)
                started = time.perf_counter()
                transfer()
                times.append(time.perf_counter() - started)
    worker.close()
    return seconds


def process_on(host: links.Host) -> Pool:
    return multiprocessing.get_context("spawn").Pool(1, links.enter, [host])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--megabits", type=int, nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--round-trip", type=int, default=100, metavar="MS")
    parser.add_argument("--megabytes", type=float, default=7.4)
    parser.add_argument("--repeats", type=int, default=3, help="after the first")
    args = parser.parse_args()
    if not links.available(with_delay=bool(args.round_trip)):
        sys.exit("This needs root, ip, tc, sysctl, vde_switch and wirefilter.")
    size, shares = int(args.megabytes * 250_000) * 4, []
    print("| link | way | first, s | bare TCP | later, s | bare TCP | Mbit/s | of bare TCP |")
    print("| --- " * 8 + "|")
    for megabits in args.megabits:
        layout = layouts.Layout(1, 1, LINKS[megabits], round_trip_ms=args.round_trip)
        with layout.build() as places:
            (worker,), (server,) = places.workers, places.servers
            services = layouts.Places((), places.coordinator, places.servers)
            with (
                contestant.on_hosts(services) as cluster,
                process_on(worker) as on_worker,
                process_on(server) as on_server,
            ):
                on_server.apply_async(serve_bare_tcp, (server.address, size))
                arguments = cluster.address, cluster.token, server.address, size, 1 + args.repeats
                seconds = on_worker.apply_async(time_transfers, arguments).get(_MOST_SECONDS)
        for direction, (own, tcp) in seconds.items():
            later, later_tcp = statistics.median(own[1:]), statistics.median(tcp[1:])
            shares.append(later_tcp / later)
            times = " | ".join(f"{each:.2f}" for each in (own[0], tcp[0], later, later_tcp))
            name = f"{megabits} Mbit/s, {args.round_trip} ms | {direction}"
            print(
                f"| {name} | {times} | {8e-6 * size / later:.1f} | {shares[-1]:.2f} |", flush=True
            )
    return 0 if min(shares) >= TARGET_SHARE_OF_TCP else 1


if __name__ == "__main__":
    sys.exit(main())
