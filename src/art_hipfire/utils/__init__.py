"""Small helpers for training scripts."""

from art_hipfire.utils._calls import limit_concurrency, retry
from art_hipfire.utils._dataset import DatasetBatch, iterate_dataset

__all__ = ["DatasetBatch", "iterate_dataset", "limit_concurrency", "retry"]
