"""Lets a package offer names without importing their modules until they are used."""

import importlib
import sys
from collections.abc import Callable


def loading_on_first_use(
    package: str, names: dict[str, tuple[str, ...]]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`. The keys of `names` are modules below drydock."""
    homes = {name: home for home, offered in names.items() for name in offered}

    def load(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"drydock.{homes[name]}"), name)

    return load, lambda: sorted({*vars(sys.modules[package]), *homes})
