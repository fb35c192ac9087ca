"""Runs on disk: checkpoints, metrics and trajectories. Nothing here needs torch, and nothing is pickled."""
