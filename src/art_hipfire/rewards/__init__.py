"""Rewards from a judge model, for tasks that have no checker."""

from art_hipfire.rewards.ruler import DEFAULT_RUBRIC, TrajectoryScore, ruler, ruler_score_group

__all__ = ["DEFAULT_RUBRIC", "TrajectoryScore", "ruler", "ruler_score_group"]
