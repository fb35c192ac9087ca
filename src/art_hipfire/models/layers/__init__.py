"""The parts of a decoder. Each holds its frozen weights, and computes what a spec describes."""
