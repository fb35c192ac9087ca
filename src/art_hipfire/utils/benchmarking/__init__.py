"""Compares logged runs in a table and in charts. It needs the `plotting` extra."""
