"""A Deeplearning4j training master, as `toJson` or `toYaml` writes it. Neither names its class."""

from collections.abc import Mapping
from typing import Any

from rainband.convert.conversion import Conversion
from rainband.spec.section import respell

_PLAIN = {
    "numWorkers": "workers",
    "batchSizePerWorker": "batch_size",
    "prefetchNumBatches": "prefetch",
    "workerPrefetchBatches": "prefetch",
    "collectTrainingStats": "collect_stats",
}
_AVERAGING = ("averagingFrequency", "saveUpdater")
_DEFAULTS = {"averagingFrequency": 5, "saveUpdater": False, "batchSizePerWorker": 16}
"""`ParameterAveragingTrainingMaster`'s, which are written out as they are part of the recipe."""
_ENCODING = ("thresholdAlgorithm", "residualPostProcessor", "minThreshold", "thresholdStep")
_SHARED = ("voidConfiguration", "numWorkersPerNode", "workerPrefetchBatches", *_ENCODING)
"""Only a `SharedTrainingMaster` has these."""
_KEYS = (*_AVERAGING, *_PLAIN, *_SHARED)


def recognizes(data: Mapping[Any, object]) -> bool:
    return not respell(data, _KEYS, "").keys().isdisjoint(_KEYS)


def convert(data: Mapping[Any, object]) -> Conversion:
    given, result = respell(data, _KEYS, ""), Conversion()
    values = {key: value for key, value in given.items() if value is not None}
    if given.keys().isdisjoint(_SHARED) or "averagingFrequency" in values:
        values, used = _DEFAULTS | values, list(_AVERAGING)
        mode = {"sync_freq": values["averagingFrequency"], "save_updater": values["saveUpdater"]}
        result.keys["mode"] = {"type": "averaging", **mode}
    else:
        used = [key for key in (*_ENCODING, "threshold") if key in given]
        result.keys["mode"] = {"type": "downpour"}
        result.remarks.append(
            "approximated SharedTrainingMaster: its workers also never wait, but each has its own "
            "optimizer and sends updates to the others; in downpour they send gradients to servers"
        )
        result.leave_out(used, "the nearest is compression: topk, which sends a fixed share")
    result.keys |= {ours: values[theirs] for theirs, ours in _PLAIN.items() if theirs in values}
    if "numWorkers" not in values:
        result.leave_out(["numWorkers"], "there it is the cluster's size; set workers to that")
    if "numWorkersPerNode" in values:
        used.append("numWorkersPerNode")
        result.leave_out(
            ["numWorkersPerNode"], "it is gpus_per_worker, which needs another mode than downpour"
        )
    others = [key for key in given if key not in (*used, *_PLAIN)]
    result.leave_out(
        others, "nothing here corresponds; leases take the place of Spark's partitions"
    )
    return result
