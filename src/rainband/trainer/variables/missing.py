"""What a variable holds in the place of a value that could not travel."""

from typing import Any, NoReturn

from torch.utils._pytree import tree_leaves

from rainband.trainer.code.refusal import refusal


class Missing:
    """Most such values are never looked at again. This refuses the run if one is."""

    def __init__(self, name: str, kind: str) -> None:
        self._name, self._kind = name, kind

    def __repr__(self) -> str:
        return f"<a {self._kind} that stayed on another worker>"

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise refusal(
            f"{self._name} holds a {self._kind}, which cannot travel to a worker that joins or "
            "starts again, and the loop needs it there; make it anew where it is used, or hold its "
            "state in numbers, tensors, lists and dicts"
        )

    __getattr__ = __call__ = __iter__ = __next__ = __len__ = __getitem__ = __setitem__ = _refuse
    __bool__ = __float__ = __int__ = __lt__ = __le__ = __gt__ = __ge__ = __neg__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse

    @classmethod
    def __torch_function__(cls, _f: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        next(leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is cls)._refuse()


def kind_of(value: Any) -> str:
    return value._kind if type(value) is Missing else type(value).__name__
