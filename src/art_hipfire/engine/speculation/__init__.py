"""Speculative decoding. A draft is kept only if it equals the engine's own draw, so it changes no bit."""
