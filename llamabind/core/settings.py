"""Pickles of a `RopeScaling` name this module."""

from llamabind.backend.settings import RopeScaling

__all__ = ["RopeScaling"]
