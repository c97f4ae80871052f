"""Drydock's own queue, as a target."""

from drydock.systems.native.target import NativeTarget

__all__ = ["NativeTarget"]
