"""The handlers, by ONNX op type.

A handler takes the emitter, the node's inputs in order and its attributes by name, and returns its
output or a tuple of them. An attribute that became an input in a later opset is one parameter for both.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Handler = Callable[..., Any]
HANDLERS: dict[str, Handler] = {}
_H = TypeVar("_H", bound=Handler)


def handles(op_types: str) -> Callable[[_H], _H]:
    def register(handler: _H) -> _H:
        HANDLERS.update(dict.fromkeys(op_types.split(), handler))
        return handler

    return register
