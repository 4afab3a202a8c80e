"""How fast a 40 MB model moves through push and pull on loopback, beside bare TCP.

A round sends the model to another process and gets it back. Rainband's side is a real parameter
server and the worker's own session code. The methods take turns, and the medians are printed.

    python benchmarks/transfer.py [--megabytes 40] [--repeats 7]
"""

import argparse
import multiprocessing
import socket
import statistics
import sys
import time
from collections.abc import Callable

import torch
from light_worker import LightWorker, submit

import rainband
from rainband.node.machine import keep_freed_memory

TARGET_GB_PER_SECOND = 1.0
TARGET_SHARE_OF_TCP = 0.35
ROUNDS = 10


def receive(connection: socket.socket, memory: memoryview) -> bool:
    while memory:
        if not (count := connection.recv_into(memory)):
            return False
        memory = memory[count:]
    return True


def echo(port: int, size: int) -> None:
    inbound, outbound = memoryview(bytearray(size)), bytearray(b"w") * size
    with socket.create_connection(("127.0.0.1", port)) as connection:
        while receive(connection, inbound):
            connection.sendall(outbound)


def bare_tcp(size: int) -> Callable[[], object]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = listener.getsockname()[1], size
        multiprocessing.get_context("spawn").Process(
            target=echo, args=arguments, daemon=True
        ).start()
        connection, _ = listener.accept()
    outbound, inbound = bytearray(b"g") * size, memoryview(bytearray(size))
    return lambda: (connection.sendall(outbound), receive(connection, inbound))


def gigabytes_per_second(one_round: Callable[[], object], size: int) -> float:
    one_round()
    started = time.perf_counter()
    for _ in range(ROUNDS):
        one_round()
    return 2 * size * ROUNDS / (time.perf_counter() - started) / 1e9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=40)
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    size = args.megabytes * 10**6
    keep_freed_memory()  # as in a trainer
    torch.set_num_threads(1)

    with rainband.LocalCluster(workers=0) as cluster, cluster.client() as client:
        worker = LightWorker(cluster.address, cluster.token, "light", size // 4)
        submit(client, mode="downpour", transport="network")
        worker.join()
        methods = {
            "bare TCP with `recv_into`": bare_tcp(size),
            "push and pull": worker.transfer,
            "push, an SGD update, and pull": worker.step,
        }
        rates: dict[str, list[float]] = {name: [] for name in methods}
        for _ in range(args.repeats):
            for name, one_round in methods.items():
                rates[name].append(gigabytes_per_second(one_round, size))
        worker.close()

    tcp, ours, _ = medians = [statistics.median(each) for each in rates.values()]
    print("| method | GB/s | range | of bare TCP |\n| --- | --- | --- | --- |")
    for (name, each), median in zip(rates.items(), medians, strict=True):
        print(f"| {name} | {median:.2f} | {min(each):.2f}–{max(each):.2f} | {median / tcp:.2f} |")
    return 0 if ours >= TARGET_GB_PER_SECOND or ours / tcp >= TARGET_SHARE_OF_TCP else 1


if __name__ == "__main__":
    sys.exit(main())
