"""A Deeplearning4j `ParameterAveragingTrainingMaster`, as `toJson` or `toYaml` writes it."""

from collections.abc import Mapping
from typing import Any

from rainband.convert.conversion import Conversion
from rainband.spec.section import respell

_PLAIN = {
    "numWorkers": "workers",
    "batchSizePerWorker": "batch_size",
    "prefetchNumBatches": "prefetch",
    "collectTrainingStats": "collect_stats",
}
_KEYS = ("averagingFrequency", "saveUpdater", *_PLAIN)
_DEFAULTS = {"averagingFrequency": 5, "saveUpdater": False, "batchSizePerWorker": 16}
"""Theirs, which are written out because they are part of the recipe."""


def recognizes(data: Mapping[Any, object]) -> bool:
    return not respell(data, _KEYS, "").keys().isdisjoint(_KEYS)


def convert(data: Mapping[Any, object]) -> Conversion:
    given = respell(data, _KEYS, "")
    values = _DEFAULTS | {key: given[key] for key in _KEYS if given.get(key) is not None}
    mode = {"sync_freq": values["averagingFrequency"], "save_updater": values["saveUpdater"]}
    result = Conversion({"mode": {"type": "averaging", **mode}})
    result.keys |= {ours: values[theirs] for theirs, ours in _PLAIN.items() if theirs in values}
    if "numWorkers" not in values:
        result.leave_out(["numWorkers"], "there it is the cluster's size; set workers to that")
    others = [key for key in given if key not in _KEYS]
    result.leave_out(
        others, "nothing here corresponds; leases take the place of Spark's partitions"
    )
    return result
