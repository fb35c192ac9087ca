"""What the user docs show and what ART scripts use is public: public.txt lists it, and it must go on working.

`uv run -m tests.api.test_public NAME...` adds names to the list, and new arguments to those that it has.
It refuses to take anything off.
"""

import importlib
import inspect
import re
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import typer
from fastapi.routing import iter_route_contexts

from art_hipfire.cli import app as cli
from art_hipfire.common.train_settings import TrainSettings
from art_hipfire.experiment import Experiment
from art_hipfire.server import create_app
from art_hipfire.tinker_server import add_tinker_routes
from tests.support.dialogue import Dialogue

LISTING = Path(__file__).with_name("public.txt")
# A module's public names are its `__all__`, or those that are given here.
MODULES = {
    "art_hipfire": None,
    "art_hipfire.backend": ["Backend"],
    "art_hipfire.cluster": None,
    "art_hipfire.dev": None,
    "art_hipfire.experiment": None,
    "art_hipfire.langgraph": None,
    "art_hipfire.local": None,
    "art_hipfire.mcp": None,
    "art_hipfire.pipeline_trainer": None,
    "art_hipfire.rewards": None,
    "art_hipfire.rewards.ruler": None,
    "art_hipfire.runs.snapshot": ["LoggedTrajectory", "RunSnapshot"],
    "art_hipfire.server": ["create_app"],
    "art_hipfire.tinker": None,
    "art_hipfire.utils": None,
    "art_hipfire.utils.benchmarking.charts": None,
    "art_hipfire.utils.benchmarking.load_trajectories": None,
    "art_hipfire.utils.benchmarking.types": None,
    "art_hipfire.utils.litellm": None,
    "art_hipfire.utils.logging": None,
    "art_hipfire.utils.sft": None,
    "art_hipfire.utils.strip_logprobs": None,
    "hipfire_adapters.dialects.served_template": ["served_template"],
    "hipfire_adapters.errors": ["TurnError"],
    "hipfire_adapters.history.certificate_policy": ["POLICY", "CertificationError", "ChoiceFacts", "Policy"],
    "hipfire_adapters.observe": None,
    "hipfire_adapters.pipeline.pipeline": ["Pipeline"],
    "hipfire_adapters.samplers": None,
    "hipfire_adapters.samplers.tinker": None,
    "hipfire_adapters.settings": ["Settings"],
}
# Classes that a caller is given, and never calls.
HANDED_OUT = {
    "LoggedTrajectory",
    "RunSnapshot",
    "Backend",
    "Evaluation",
    "Observed",
    "OpenTurn",
    "SglangSampler",
    "TurnError",
    "VllmSampler",
}
OURS = ("art_hipfire", "hipfire_adapters")
PROTOCOLS = re.compile(r"__a?(enter|exit|iter|await|len|call|getitem)__")


def arguments(function):
    """As in a signature, with a bare `=` for a default."""
    empty, signature = inspect.Parameter.empty, inspect.signature(function)
    bare = [
        one.replace(annotation=empty, default=empty if one.default is empty else ...)
        for name, one in signature.parameters.items()
        if name not in ("self", "cls")
    ]
    return str(inspect.Signature(bare)).replace("=Ellipsis", "=")


def describe(name, value):
    ours = getattr(value, "__module__", "").startswith(OURS)
    is_class = inspect.isclass(value) and ours
    if not (is_class or (ours and inspect.isroutine(value))) or (is_class and issubclass(value, dict)):
        return {name: ""}
    plain_error = is_class and issubclass(value, Exception) and "__init__" not in vars(value)
    found = {name: "" if plain_error or value.__name__ in HANDED_OUT else arguments(value)}
    fields = re.findall(r"\w+", found[name])
    for owner in value.__mro__ if is_class else ():
        members = {*vars(owner), *inspect.get_annotations(owner)} - {"model_config", "model_post_init"}
        for member in members if owner.__module__.startswith(OURS) else ():
            if PROTOCOLS.fullmatch(member):
                found[f"{name}.{member}"] = ""
            elif not member.startswith("_") and member not in fields:
                found |= describe(f"{name}.{member}", getattr(value, member, None))
    return found


def flags(command):
    named = [one for one in command.params if one.param_type_name == "option"]
    words = [one.name + "=" * (not one.required) for one in command.params if one not in named]
    words += ["/", "*"]
    words += [flag + "=" * (not one.required) for one in named for flag in (*one.opts, *one.secondary_opts)]
    return f"({', '.join(words)})"


def routes():
    app = create_app(Dialogue().pipeline)
    add_tinker_routes(app, "model", Mock(), Path("unused"))
    for route in iter_route_contexts(app.routes):
        for method in route.methods if "{route:path}" not in route.path else ():  # the refusal of all others
            yield f"{method} {re.sub('{.*?}', '{}', route.path)}"


def product():
    """Each public thing's name, and its arguments if it takes any."""
    found = dict.fromkeys(routes(), "")
    for path, names in MODULES.items():
        module = importlib.import_module(path)
        for name in names or module.__all__:
            found |= describe(f"{path}.{name}", getattr(module, name))
    for name, command in typer.main.get_command(cli).commands.items():
        found[f"art-hipfire {name}"] = flags(command)
    options = [flag for action in Experiment._parser()._actions for flag in action.option_strings]
    found["flags of an experiment"] = f"(*, {'=, '.join(options)}=)"
    found["options of backend.train"] = arguments(TrainSettings)
    return found


def listed():
    parts = (line.partition("(") for line in LISTING.read_text().splitlines())
    return {name: bracket + rest for name, bracket, rest in parts}


def promises(text):
    """What a caller may do with these arguments, and which of them it must give."""
    words = [word for word in text.strip("()").split(", ") if word]
    keywords_from = words.index("/") if "/" in words else 0
    places_until = next((at for at, word in enumerate(words) if word.startswith("*")), len(words))
    allowed, required = set(), set()
    for at, word in enumerate(words):
        name = word.removesuffix("=")
        if word.startswith("*"):
            allowed |= (
                {"any keywords" if word.startswith("**") else "any further arguments"}
                if word != "*"
                else set()
            )
        elif word != "/":
            allowed |= {f"{name} by name"} if at >= keywords_from else set()
            allowed |= {f"{name} in place {at - (at > keywords_from > 0)}"} if at < places_until else set()
            required |= {name} if name == word else set()
    return allowed, required


def breaks(old, new):
    for name, before in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif before:
            (allowed, required), (still_allowed, now_required) = promises(before), promises(new[name])
            yield from (f"{name} no longer takes {what}" for what in sorted(allowed - still_allowed))
            yield from (f"{name} now requires {what}" for what in sorted(now_required - required))


def test_all_that_is_listed_still_works():
    assert len(listed()) > 150
    assert list(breaks(listed(), product())) == []


@pytest.mark.parametrize(
    ("now", "problems"),
    [
        ({"f": "(a=, b=, d=, *, c=, e=, **more)", "g": ""}, []),
        ({}, ["f is gone"]),
        ({"f": "(a, b=, *, **more)"}, ["f no longer takes c by name"]),
        ({"f": "(a, *, b=, c=, **more)"}, ["f no longer takes b in place 1"]),
        ({"f": "(a, /, b=, *, c=, **more)"}, ["f no longer takes a by name"]),
        ({"f": "(a, b=, *, c=)"}, ["f no longer takes any keywords"]),
        ({"f": "(a, b, *, c=, d, **more)"}, ["f now requires b", "f now requires d"]),
    ],
)
def test_control_only_an_addition_passes(now, problems):
    assert list(breaks({"f": "(a, b=, *, c=, **more)"}, now)) == problems


if __name__ == "__main__":
    current = product()
    if broken := list(breaks(listed(), current)):
        raise SystemExit("\n".join(broken))
    LISTING.write_text("".join(f"{name}{current[name]}\n" for name in sorted({*listed(), *sys.argv[1:]})))
