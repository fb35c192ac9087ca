"""Converts LiteLLM's replies. It does not import LiteLLM."""

from typing import Any

from openai.types.chat.chat_completion import Choice

__all__ = ["convert_litellm_choice_to_openai"]


def convert_litellm_choice_to_openai(litellm_choice: Any) -> Choice:
    """The same choice in the OpenAI SDK's class. Either can be appended to a trajectory and trained on."""
    fields = litellm_choice.model_dump(warnings=False)
    extensions = fields.pop("provider_specific_fields", None) or {}  # These name the turn's record.
    return Choice.construct(**extensions | fields)
