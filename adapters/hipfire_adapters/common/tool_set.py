"""Tools that many requests share, so that what follows from them alone is worked out once."""

import json
from functools import cached_property

from hipfire_adapters.common.records import Tool


class ToolSet(tuple[Tool, ...]):
    """A request's tools."""

    @cached_property
    def text(self) -> str:
        """The functions as a JSON array, with the client's key order."""
        fields = [
            {"name": t.name, "description": t.description, "parameters": t.parameters, "strict": t.strict}
            for t in self
        ]
        return json.dumps([{key: value for key, value in f.items() if value is not None} for f in fields])
