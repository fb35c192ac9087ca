"""Sampling and training on a Tinker service. Rendering, parsing and records stay in this process."""

from art_hipfire.tinker.backend import TinkerBackend

__all__ = ["TinkerBackend"]
