"""Sampling and training in this process, on one copy of the weights."""

from art_hipfire.local.backend import LocalBackend

__all__ = ["LocalBackend"]
