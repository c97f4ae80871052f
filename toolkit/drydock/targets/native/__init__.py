"""Drydock's own queue, as a target."""

from drydock.targets.native.target import NativeTarget

__all__ = ["NativeTarget"]
