"""Training on the weights that sample."""
