"""The variables by which NCCL finds the other processes of a group."""

import os
from collections.abc import Sequence


def set_up_nccl(devices: Sequence[str], process: int) -> None:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if len(set(devices)) < len(devices):  # NCCL lets two ranks share a GPU only on "two machines"
        os.environ["NCCL_HOSTID"] = f"rainband-{process}"
