"""The typed flags that every experiment shares, with an optional TOML file."""

import argparse
import inspect
import re
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from art_hipfire.common.speculation_settings import DEFAULT_SPECULATE, MAX_DRAFT_DEPTH, Speculate
from art_hipfire.common.text import read_text

if TYPE_CHECKING:
    from art_hipfire.backend import Backend

__all__ = ["Experiment"]

_ENGINE_FLAGS = {"context", "device", "dtype", "kv", "weights", "slots", "store", "speculate", "draft_depth"}
_REDECLARABLE_FLAGS = {"workers", "store", "speculate", "draft_depth"}
_FLAGS_BY_BACKEND = {
    "local": {*_ENGINE_FLAGS, "sampler", "sampler_url"},
    "ray": {*_ENGINE_FLAGS, "workers"},
    "tinker": {"context"},
}


class Experiment(BaseModel):
    """Subclass this to change a default or to add a flag: `learning_rate` becomes `--learning-rate`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    model: str = Field(description="the base model: a Hub name, a folder or a .mq4 file")
    steps: int = Field(100, description="train until the run has this many steps")
    seed: int = Field(0, description="fixes every sample and the adapter's start")
    path: str = Field(".art", description="where runs are kept; the same command resumes its run")
    backend: Literal["local", "ray", "tinker"] = Field("local", description="local, ray or tinker")
    workers: int | None = Field(None, ge=1, description="Ray workers; one for each GPU if omitted")
    store: str | None = Field(None, repr=False, description="share turns through this redis:// URL")
    sampler: Literal["vllm", "sglang"] | None = Field(None, description="sample on vllm or sglang")
    sampler_url: str | None = Field(None, description="where that server is")
    device: str | None = Field(None, description="such as cpu or cuda:1; the best one if omitted")
    dtype: Literal["float32", "bfloat16"] | None = Field(None, description="float32 or bfloat16")
    kv: Literal["auto", "q8"] | None = Field(None, description="q8 keeps keys and values in 8 bits")
    weights: Literal["auto", "mq4"] | None = Field(None, description="mq4 packs weights into 4 bits")
    slots: int | None = Field(None, description="sequences sampled at once")
    context: int | None = Field(None, description="the longest sequence, in tokens")
    speculate: Speculate | None = Field(
        None,
        description=f"what drafts tokens ahead, which changes only the speed; {DEFAULT_SPECULATE} if omitted",
    )
    draft_depth: int | None = Field(
        None, ge=1, le=MAX_DRAFT_DEPTH, description="tokens drafted in a step; as many as pay"
    )

    @classmethod
    def parse(cls, argv: Sequence[str] | None = None) -> Self:
        """Reads the command line. Bad input exits with status 2.

        Flags override the `--config` file, which overrides the defaults.
        """
        parser = cls._parser()
        flags = vars(parser.parse_args(argv))
        file = flags.pop("config", None)
        try:
            values, locations = _read_toml(Path(file)) if file else ({}, {})
        except (OSError, ValueError) as error:
            parser.error(str(error))
        try:
            return cls.model_validate(values | flags)
        except ValidationError as error:
            locations = {name: place for name, place in locations.items() if name not in flags}
            parser.error("; ".join(_explain(problem, locations) for problem in error.errors()))

    def open_backend(self) -> "Backend":
        """The backend that the flags describe, for `async with`."""
        from art_hipfire.cluster import ClusterBackend
        from art_hipfire.local import LocalBackend
        from art_hipfire.tinker import TinkerBackend

        kind = {"local": LocalBackend, "ray": ClusterBackend, "tinker": TinkerBackend}[self.backend]
        options = self.model_dump(
            include=_FLAGS_BY_BACKEND[self.backend] & self._backend_flags(), exclude_none=True
        )
        return kind(path=self.path, seed=self.seed, **options)

    def model_post_init(self, context: Any, /) -> None:
        """Refuses flags that contradict each other, or that the backend cannot use."""
        # This is not a field constraint, since a subclass that changes the default would drop that.
        if self.steps < 0:
            raise ValueError("steps must not be negative")
        if (self.sampler is None) != (self.sampler_url is None):
            raise ValueError("--sampler and --sampler-url go together")
        for name in sorted(self._backend_flags() - _FLAGS_BY_BACKEND[self.backend]):
            if name in self.model_fields_set and getattr(self, name) is not None:
                raise ValueError(f"{_flag(name)} has no meaning with --backend {self.backend}")

    @classmethod
    def _backend_flags(cls) -> set[str]:
        """The flags that go to a backend. A subclass that declares one like `workers` keeps that flag."""
        subclasses = (kind for kind in cls.__mro__ if issubclass(kind, Experiment) and kind is not Experiment)
        redeclared = {name for kind in subclasses for name in inspect.get_annotations(kind)}
        return set().union(*_FLAGS_BY_BACKEND.values()) - (redeclared & _REDECLARABLE_FLAGS)

    @classmethod
    def _parser(cls) -> argparse.ArgumentParser:
        about = getattr(sys.modules.get(cls.__module__), "__doc__", None)
        parser = argparse.ArgumentParser(
            description=about, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        parser.add_argument("--config", metavar="FILE", help="a TOML file whose keys are these flags")
        for name, field in cls.model_fields.items():
            text = field.description or getattr(Experiment.model_fields.get(name), "description", "")
            if not field.is_required() and field.default is not None:
                text += f" (default: {field.get_default(call_default_factory=True)})"
            parser.add_argument(
                _flag(name), help=text.replace("%", "%%"), **_argparse_options(field.annotation)
            )
        return parser


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _argparse_options(annotation: Any) -> dict[str, Any]:
    """How many values a field's flag takes. The values stay strings, which pydantic converts."""
    if annotation in (bool, bool | None):
        return {"action": argparse.BooleanOptionalAction}
    is_sequence = any(get_origin(member) in (list, tuple) for member in (annotation, *get_args(annotation)))
    return {"nargs": "*"} if is_sequence else {}


def _read_toml(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The file's values by field name, and the location of each as `file:line`."""
    text = read_text(path.open("rb"), path)
    lines = text.split("\n")
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path}: {error}") from error
    values = {}
    locations = {}
    for key, value in table.items():
        # tomllib keeps no positions, so find the line on which the key or its table begins.
        start = re.compile(rf"""\s*\[*["']?{re.escape(key)}["']?\s*[=.\]]""")
        number = next((n for n, line in enumerate(lines, start=1) if start.match(line)), 1)
        name = key.replace("-", "_")
        if name in values:
            raise ValueError(f"{path}:{number}: {name} is set twice")
        values[name] = value
        locations[name] = f"{path}:{number}"
    return values, locations


def _explain(problem: ErrorDetails, locations: dict[str, str]) -> str:
    """One of pydantic's errors, with the file and line or the flag that it came from."""
    message = "no such setting" if problem["type"] == "extra_forbidden" else problem["msg"]
    if not problem["loc"]:
        return message
    name = str(problem["loc"][0])
    return f"{locations[name]}: {name}: {message}" if name in locations else f"{_flag(name)}: {message}"
