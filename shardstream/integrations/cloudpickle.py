"""cloudpickle, extended to the lazy imports of Python 3.15."""

from operator import getitem
from types import LazyImportType
from typing import Any

import cloudpickle


class UserCodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles lambdas, closures and local classes by value."""

    def reducer_override(self, value: Any) -> Any:
        # A function's globals may hold an unresolved `lazy import`, which cloudpickle rejects.
        if isinstance(value, LazyImportType):
            return getitem, ((value.resolve(),), 0)
        return super().reducer_override(value)
