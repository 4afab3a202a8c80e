"""`exact.py`, with plain SGD on `counts`, which so gain the same each time a sample is applied."""

from exact import build_hooks, build_model, compute_loss, compute_metrics, eval_data, train_data
from torch import optim

__all__ = [
    "build_hooks",
    "build_model",
    "compute_loss",
    "compute_metrics",
    "eval_data",
    "train_data",
]


def build_optimizer(model, params):
    counter, table = optim.SGD([model.counts], lr=1), [model.table.weight]
    if params.get("adam"):
        for_table = optim.SparseAdam if params.get("sparse") else optim.Adam
        return [counter, optim.Adam([model.position], lr=0.25), for_table(table, lr=0.25)]
    return [counter, optim.SGD([model.position], lr=0.25, momentum=0.5), optim.SGD(table, lr=1)]
