"""The constructor arguments of a base trainer, by name."""

import inspect
from typing import Any


def bind_parameters(
    base_classes: tuple[type, ...], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> dict[str, Any]:
    """Return `arguments` and `keywords` as keywords for the first of `base_classes`.

    A constructor that takes `*args` is assumed to pass them on to the next class.
    """
    for base_class in base_classes:
        # A mixin inherits the constructor of `Trainer`, although the next class may override it.
        if "__init__" not in vars(base_class):
            continue
        signature = inspect.signature(base_class.__init__)  # type: ignore[misc]
        kinds = [parameter.kind for parameter in signature.parameters.values()]
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            break
    _, *positional = signature.bind_partial(None, *arguments).arguments.items()
    return dict(**dict(positional), **keywords)
