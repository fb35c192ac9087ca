"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

RunFolder = Annotated[
    Path, typer.Argument(metavar="RUN", help="A run's folder, or a folder with one run in it.")
]
