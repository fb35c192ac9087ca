"""Sampling and training on Ray workers, each with its own copy of the weights."""

from art_hipfire.cluster.backend import ClusterBackend

__all__ = ["ClusterBackend"]
