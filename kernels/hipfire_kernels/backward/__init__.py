"""What backward passes need beyond autograd: gradients between trees, and results that are recomputed."""
