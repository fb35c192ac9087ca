"""A model's own Jinja chat template, in a sandbox and with the helpers that transformers gives it."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template as Compiled
from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from hipfire_adapters.errors import TurnError

_NO_TEMPLATE = "{{ raise_exception('this model has no chat template') }}"


class _Generation(Extension):
    """Training templates mark the assistant's text with this block, which renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


@lru_cache(maxsize=16)
def _compile(source: str) -> tuple[Compiled, set[str]]:
    """The template, and the variables that it reads."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _to_json
    return environment.from_string(source), meta.find_undeclared_variables(environment.parse(source))


class Template:
    def __init__(self, tokenizer: Any) -> None:
        source = tokenizer.chat_template or _NO_TEMPLATE
        self.source: str = source if isinstance(source, str) else source.get("tool_use") or source["default"]
        self._compiled, variables = _compile(self.source)
        self._fixed = {
            **{name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
            "raise_exception": _raise,
            # One date for the life of the process: midnight must not rewrite every conversation.
            "strftime_now": datetime.now().strftime,
        }
        ours = {"messages", "tools", "add_generation_prompt", *self._fixed}
        self.arguments = variables - ours

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]],
        args: dict[str, Any],
        generate: bool,
    ) -> str:
        given = {"messages": messages, "tools": tools or None, "add_generation_prompt": generate}
        try:
            return self._compiled.render(args | self._fixed | given)
        except Exception as error:  # a template is a program, and may fail in any way on a client's data
            raise TurnError(
                f"The chat template refused this conversation: {str(error)!r}", code="template_error"
            ) from error
