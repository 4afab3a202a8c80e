"""The hosts and clusters on which scenes are played, each started when it is first needed."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import contestant
from layouts import Layout, OneHost, Places


@dataclass(frozen=True)
class Options:
    transport: str
    gpus: int
    """Those that the workers share."""
    settings: list[str]
    """For `--set`, in every run of Rainband's."""


class Stage(ExitStack):
    def __init__(self, layout: Layout | OneHost, options: Options) -> None:
        super().__init__()
        self.layout, self.options = layout, options

    @cached_property
    def places(self) -> Places | None:
        return None if isinstance(self.layout, OneHost) else self.enter_context(self.layout.build())

    @cached_property
    def cluster(self) -> contestant.Cluster:
        gpus = self.options.gpus
        if self.places:
            started = contestant.on_hosts(self.places, self.options.transport, gpus)
        else:
            started = contestant.one_host(self.layout.workers, gpus_per_worker=min(gpus, 1))
        return self.enter_context(started)


class Stages:
    """Starting a cluster takes longer than most turns, so one stands while scenes need it."""

    def __init__(self, options: Options) -> None:
        self._options, self._stack = options, ExitStack()
        self._standing: dict[Layout | OneHost, Stage] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._stack.__exit__(*failure)

    def __getitem__(self, layout: Layout | OneHost) -> Stage:
        if layout not in self._standing:
            self._standing[layout] = self._stack.enter_context(Stage(layout, self._options))
        return self._standing[layout]

    def keep_only(self, layouts: Collection[Layout | OneHost]) -> None:
        for layout in self._standing.keys() - layouts:
            self._standing.pop(layout).close()
