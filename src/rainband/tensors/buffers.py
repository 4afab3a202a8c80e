"""How the buffers of several batches or workers, such as BatchNorm's statistics, become one set."""

from rainband.tensors.flat import Vector, blend


def blend_buffers(own: Vector, theirs: Vector, fraction: float) -> None:
    """Moves `own` that part of the way to `theirs`."""
    for mine, other in zip(own.regions, theirs.regions, strict=True):
        blend(mine, other, fraction)


class BufferMean:
    """Keeps in `into` the mean of the buffers that have been added, weighted by their samples."""

    def __init__(self, into: Vector) -> None:
        self._into = into
        self.samples = 0

    def add(self, buffers: Vector, samples: int) -> None:
        if self.samples:
            blend_buffers(self._into, buffers, samples / (self.samples + samples))
        else:
            self._into.assign(buffers)
        self.samples += samples
