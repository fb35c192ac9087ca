"""Tensors in, tensors out. `ops` is the way in; `gpu` holds the Triton kernels and `cpu` their torch forms.

Every forward operation gives a row the same bits whichever rows it is computed with.
"""
