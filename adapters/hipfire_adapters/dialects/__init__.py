"""Chat formats: how messages are rendered, and how samples are parsed and constrained.

`dialect.py` defines the interface, and `registry.py` picks the dialect that fits a tokenizer's template.
`qwen/`, `gemma/`, `llama.py` and `harmony.py` hold the formats. The other modules are what they share.
"""
