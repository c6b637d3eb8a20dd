"""A name that is neither real nor stood in for. Unlike a mock, it never makes up an answer."""

from typing import NoReturn


class CannotRun(BaseException):
    """The probe cannot tell. Not an Exception, so that no handler in the source or the probe takes it for a result."""


class Unknown:
    __slots__ = ("__reason",)

    def __init__(self, reason: str) -> None:
        self.__reason = reason

    def __repr__(self) -> str:
        return f"<unknown: {self.__reason}>"

    def __getattr__(self, name: str) -> NoReturn:
        if is_dunder(name):  # abc, dataclasses and functools look for these on any value
            raise AttributeError(name)
        raise CannotRun(self.__reason)

    def __refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise CannotRun(self.__reason)

    __call__ = __mro_entries__ = __instancecheck__ = __subclasscheck__ = __enter__ = __exit__ = __refuse
    __bool__ = __index__ = __int__ = __float__ = __neg__ = __refuse
    __len__ = __iter__ = __contains__ = __getitem__ = __setitem__ = __refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __and__ = __or__ = __refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rand__ = __ror__ = __refuse
    __hash__ = object.__hash__


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")
