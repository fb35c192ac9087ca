"""Asks a model for tasks that a set of tools can solve."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json, to_jsonable_python

from art_hipfire.common.text import printable
from art_hipfire.rewards.judge import open_judge
from art_hipfire.rollouts.capture import no_capture
from art_hipfire.rollouts.model import Model

_INSTRUCTIONS = """\
The user sends JSON that describes the tools and resources of a server. Write {count} requests that a person \
might make of an assistant who has them. Each must be solvable with them, name no tool, and differ from the \
others. Rate each from 1, if one call solves it, to 5, if it takes many calls that depend on each other. \
Cover that whole range.

Reply with JSON alone: {{"scenarios": [{{"task": "the request", "difficulty": 1}}, ...]}}

{custom}"""


class GeneratedScenario(BaseModel):
    """One task, and how hard its writer took it to be."""

    model_config = ConfigDict(extra="forbid")

    task: str
    difficulty: int = Field(ge=1, le=5)


class GeneratedScenarioCollection(BaseModel):
    """The tasks of one call to `generate_scenarios`."""

    model_config = ConfigDict(extra="forbid")

    scenarios: list[GeneratedScenario]


async def generate_scenarios(
    tools: Sequence[Any],
    resources: Sequence[Any] | None = None,
    num_scenarios: int = 24,
    show_preview: bool = True,
    custom_instructions: str | None = None,
    generator_model: str | Model[Any] = "openai/gpt-4.1-mini",
    generator_api_key: str | None = None,
    generator_base_url: str | None = None,
) -> GeneratedScenarioCollection:
    """Has a model write tasks. `tools` and `resources` are dicts, or the MCP SDK's own objects.

    A name as `generator_model` is OpenRouter's, unless `generator_base_url` names another server.
    A reply that is not `num_scenarios` tasks raises ValueError.
    """
    if not (tools or resources) or num_scenarios < 1:
        raise ValueError("generate_scenarios needs a tool or a resource, and num_scenarios of at least 1")
    if isinstance(generator_model, str):
        generator_model = f"{'hosted_vllm' if generator_base_url else 'openrouter'}/{generator_model}"
    given = {"api_key": generator_api_key, "api_base": generator_base_url}
    schema = GeneratedScenarioCollection.model_json_schema()
    schema["properties"]["scenarios"] |= {"minItems": num_scenarios, "maxItems": num_scenarios}
    instructions = _INSTRUCTIONS.format(count=num_scenarios, custom=custom_instructions or "").rstrip()
    messages = [
        {"role": "system", "content": instructions},
        {"role": "user", "content": to_json({"tools": tools, "resources": resources or []}).decode()},
    ]
    response_format = {
        "type": "json_schema",
        "json_schema": {"name": "tasks", "strict": True, "schema": schema},
    }
    async with open_judge(
        generator_model, None, {name: value for name, value in given.items() if value}
    ) as ask:
        with no_capture():
            reply = await ask(messages=messages, response_format=response_format)
    collection = GeneratedScenarioCollection.model_validate_json(reply.choices[0].message.content or "")
    if len(collection.scenarios) != num_scenarios:
        raise ValueError(f"the model wrote {len(collection.scenarios)} scenarios, not {num_scenarios}")
    if show_preview:
        preview_scenarios(collection.scenarios)
    return collection


def preview_scenarios(scenarios: Sequence[GeneratedScenario | Mapping[str, Any]], n: int = 5) -> None:
    """Prints the beginning of the first `n` tasks, each after its difficulty."""
    for scenario in to_jsonable_python(scenarios[:n]):
        print(f"[{scenario.get('difficulty', '?')}] {printable(scenario['task'][:120])}")
