"""The values of `speculate` and `draft_depth`. The command line reads them without importing torch."""

from typing import Literal

Speculate = Literal["auto", "off", "ngram", "mtp"]
DEFAULT_SPECULATE: Speculate = "auto"
MTP_MODES = ("auto", "mtp")  # These load a model's MTP head.
MAX_DRAFT_DEPTH = 7
