"""Runs on disk: checkpoints, metrics and trajectories.

`folder` reads a run's files, `snapshot` is the public view of them, and `writer` writes them.
Nothing here needs torch, and nothing is pickled.
"""
