"""Reads and seeds Python's, NumPy's and PyTorch's random generators, in place."""

import random
from collections.abc import Callable
from copy import deepcopy
from functools import partial

import numpy as np
import torch

Generator = random.Random | np.random.BitGenerator | np.random.RandomState | torch.Generator
KINDS = random.Random, np.random.BitGenerator, np.random.RandomState, torch.Generator
"""A `numpy.random.Generator` keeps all of its state in its `BitGenerator`."""


def in_common() -> list[Generator]:
    """The global ones that are in use."""
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    pythons: random.Random = vars(random)["_inst"]
    return [pythons, np.random.mtrand._rand, torch.default_generator, *on_gpus]


def is_own(generator: Generator) -> bool:
    """False for the global ones, which libraries often hold, and for what cannot be seeded."""
    if isinstance(generator, random.Random):
        is_global = generator is getattr(random.seed, "__self__", None)
        return not (is_global or isinstance(generator, random.SystemRandom))
    if isinstance(generator, torch.Generator):
        defaults = torch.default_generator, *torch.cuda.default_generators
        return not any(generator is default for default in defaults)
    bits = generator._bit_generator if isinstance(generator, np.random.RandomState) else generator
    return bits is not np.random.mtrand._rand._bit_generator


def state_of(generator: Generator) -> object:
    """A value whose `repr` is the same for generators that would draw the same."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.RandomState):
        generator = generator._bit_generator
    return tuple(deepcopy(generator).random_raw(4).tolist())


def bookmark(generator: Generator) -> Callable[[], object]:
    """Gives a function that puts it back in its present state."""
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if isinstance(generator, torch.Generator):
        return partial(generator.set_state, generator.get_state())
    if isinstance(generator, np.random.RandomState):
        return partial(generator.set_state, generator.get_state(legacy=False))
    return partial(setattr, generator, "state", generator.state)


def reseed(generator: Generator, seed: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, torch.Generator):
        if generator.device.type == "cpu":
            # Code may take its own seeds from `initial_seed()`, with which the state begins.
            initial = generator.get_state()[:8]
            generator.set_state(torch.cat([initial, generator.manual_seed(seed).get_state()[8:]]))
        elif torch.cuda.is_initialized():  # which it never is in a loader
            generator.manual_seed(seed)
    elif isinstance(generator, np.random.MT19937):  # a new one takes fifty times as long
        reseed(np.random.RandomState(generator), seed)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif isinstance(bits := generator._bit_generator, np.random.MT19937):
        generator.seed(divmod(seed, 2**32))
    else:
        generator.set_state(np.random.RandomState(type(bits)(seed)).get_state(legacy=False))
