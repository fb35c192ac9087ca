"""Per model family: how messages are rendered, and how samples are parsed and constrained."""
