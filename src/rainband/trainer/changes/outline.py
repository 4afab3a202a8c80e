"""Tells whether a model still holds the same tensors, far faster than `state_dict` could."""

from collections.abc import Iterator
from itertools import chain

from torch import nn

_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")


class Outline:
    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self.is_plain = all(map(_is_plain, modules))
        self._holders = [d for m in modules for d in (m._parameters, m._buffers, m._modules)]
        self._held = list(self._members()) if self.is_plain else []  # so that no id is used again
        self._ids = list(map(id, self._held))

    def is_current(self) -> bool:
        """Never, for a model that makes up its own state dict."""
        return self.is_plain and list(map(id, self._members())) == self._ids

    def _members(self) -> Iterator[object]:
        return chain.from_iterable(holder.values() for holder in self._holders)


def _is_plain(module: nn.Module) -> bool:
    has_hooks = module._state_dict_hooks or module._state_dict_pre_hooks
    is_own = any(getattr(type(module), name) is not getattr(nn.Module, name) for name in _METHODS)
    return isinstance(module._buffers, dict) and not (has_hooks or is_own)
