"""Runs a program of the user's as a rollout."""
