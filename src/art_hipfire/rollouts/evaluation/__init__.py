"""`evaluate`: checkpoints meet the same tasks with the same randomness, and are compared in pairs."""
