"""Chat Completions: a request becomes a `Turn`, and the turn's events become a reply."""

from hipfire_adapters.protocols.chat.messages import read_messages, write_message
from hipfire_adapters.protocols.chat.reply import complete, stream, write_completion
from hipfire_adapters.protocols.chat.request import ChatRequest, ConversationParser, parse, read_tools

__all__ = [
    "ChatRequest",
    "ConversationParser",
    "complete",
    "parse",
    "read_messages",
    "read_tools",
    "stream",
    "write_completion",
    "write_message",
]
