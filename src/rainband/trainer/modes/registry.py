"""The modes in which the servers hold the model, by the name that a spec gives them."""

from collections.abc import Callable
from typing import Any

from rainband.job.plan import Plan
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.averaging import AveragingExchange
from rainband.trainer.modes.diloco import DilocoExchange
from rainband.trainer.modes.downpour import DownpourExchange
from rainband.trainer.modes.elastic import ElasticExchange
from rainband.trainer.modes.exchange import Exchange
from rainband.trainer.modes.synchronous import SynchronousExchange
from rainband.trainer.optim.stepper import Stepper

EXCHANGES: dict[str, Callable[[Any, Plan, Replica, Stepper], Exchange]] = {
    "synchronous": SynchronousExchange,
    "downpour": DownpourExchange,
    "elastic": ElasticExchange,
    "averaging": AveragingExchange,
    "diloco": DilocoExchange,
}
