"""Anthropic's Messages: a request becomes a `Turn`, and the turn's events become a message."""

from hipfire_adapters.protocols.messages.errors import error_body
from hipfire_adapters.protocols.messages.request import MessagesRequest, parse, parse_count
from hipfire_adapters.protocols.messages.service import MessagesApi

__all__ = ["MessagesApi", "MessagesRequest", "error_body", "parse", "parse_count"]
