"""How a run's samples divide into batches, steps and epochs.

Batches are numbered from 0 across the whole run. Everything here is a function of the spec and
the size of the data alone, so every process works it out for itself and gets the same answer.
"""

from collections.abc import Sequence

from rainband.errors import DataError, SpecError
from rainband.spec import RunSpec
from rainband.spec.scalars import LARGEST_INTEGER
from rainband.text import counted


class Plan:
    def __init__(self, spec: RunSpec, train_samples: int, eval_samples: int = 0) -> None:
        """With no `train_samples`, a script draws its own batches, and the run is one epoch."""
        self.spec = spec
        self.train_samples = train_samples
        self.eval_samples = eval_samples
        self.batches_per_step = spec.step_batches
        self.batches_per_epoch = self._count_batches()
        if (most := max(train_samples, eval_samples)) > LARGEST_INTEGER:
            raise DataError(f"a dataset has {most:,} samples; the limit is {LARGEST_INTEGER:,}")
        if not self.batches_per_epoch:
            samples = counted(train_samples, "sample")
            raise DataError(f"train_data has {samples}, which make no batch of {spec.batch_size}")
        self.steps_per_epoch = -(-self.batches_per_epoch // self.batches_per_step)
        self.eval_batches = -(-eval_samples // spec.batch_size)
        limits = [spec.max_steps, spec.epochs and spec.epochs * self.steps_per_epoch]
        asked = min(filter(None, limits), default=self.steps_per_epoch)
        # More stands for "for ever", and could not be numbered in 64 bits.
        self.total_steps = min(asked, self.step_of(LARGEST_INTEGER))
        self.total_batches = self.first_batch(self.total_steps)
        self.mode = spec.mode.resolved(self.steps_per_epoch)

    @property
    def has_dataset(self) -> bool:
        return self.train_samples > 0

    @property
    def may_split_steps(self) -> bool:
        """Whether several processes may compute the batches of one step."""
        return self.spec.processes > 1 and self.batches_per_step > 1

    def first_batch(self, step: int) -> int:
        epoch, within = divmod(step, self.steps_per_epoch)
        return epoch * self.batches_per_epoch + within * self.batches_per_step

    def step_of(self, batch: int) -> int:
        epoch, index = divmod(batch, self.batches_per_epoch)
        return epoch * self.steps_per_epoch + index // self.batches_per_step

    def batches_of(self, step: int, count: int = 1) -> range:
        """The batches of `count` steps from `step` on, as far as the run goes."""
        stop = min(self.first_batch(step + count), self.total_batches)
        return range(self.first_batch(step), stop)

    def is_step(self, batches: Sequence[int]) -> bool:
        """Whether they are all of one step's, and no others."""
        return bool(batches) and sorted(batches) == list(self.batches_of(self.step_of(batches[0])))

    def epoch_of(self, batch: int) -> int:
        return batch // self.batches_per_epoch

    def positions(self, batch: int) -> range:
        """Where a training batch's samples stand in its epoch's order."""
        start = batch % self.batches_per_epoch * self.spec.batch_size
        return range(start, min(start + self.spec.batch_size, self.train_samples))

    def eval_positions(self, batch: int) -> range:
        start = batch * self.spec.batch_size
        return range(start, min(start + self.spec.batch_size, self.eval_samples))

    def describe(self) -> str:
        """The size of the run and the values that were chosen for it, in a line."""
        size = f"{self.batches_per_step} × {self.spec.batch_size} samples"
        if not self.has_dataset:
            size = f"{self.batches_per_step:,} batch{'es' * (self.batches_per_step > 1)}"
        return f"{counted(self.total_steps, 'step')} of {size}; {self.mode.describe()}"

    def _count_batches(self) -> int:
        """Of an epoch."""
        spec = self.spec
        if self.has_dataset:
            whole, rest = divmod(self.train_samples, spec.batch_size)
            return whole + (rest > 0 and not spec.drop_last)
        if not spec.max_steps:
            raise SpecError(
                "a script that gives rainband.prepare no train_data has no epochs to end its run; "
                "give max_steps, there or with --max-steps" + ", and no epochs" * bool(spec.epochs)
            )
        return spec.max_steps * self.batches_per_step
