"""A Sampler that says what a test tells it to."""

import asyncio
import json
import re
from collections import deque
from dataclasses import dataclass, field

from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from hipfire_adapters.sampling import Capabilities, SampleChunk, SamplerError
from hipfire_adapters.schemas.lark import LIMITS


@dataclass
class Pause:
    """Within a sample: sets `reached`, then waits for `resume`."""

    reached: asyncio.Event = field(default_factory=asyncio.Event)
    resume: asyncio.Event = field(default_factory=asyncio.Event)


class ScriptedSampler:
    """Each request takes the next sample given to `say`, or else `respond(request)`.

    A sample is a part or a list of parts: text (whose tags become added tokens), a token id, a Pause, or an
    exception to raise. The end token follows unless the sample has one. `max_tokens` cuts it short, and a
    sample that the request's grammar forbids fails the request.
    """

    def __init__(self, tokenizer, *samples, respond=None, chunk=1, context=32_768, **capabilities):
        self.tokenizer = tokenizer
        self.capabilities = Capabilities(context=context, **capabilities)
        self.samples = deque(samples)
        self.respond = respond
        self.chunk = chunk
        self.version = None
        self.requests = []
        self.running = 0
        self._served = deque(maxlen=16)
        self._trie = self._bytes = None

    def say(self, *samples):
        self.samples.extend(samples)

    def spell(self, text):
        """One token a byte: never an added token, and not how the tokenizer would cut it."""
        return [self.byte(byte) for byte in text.encode()]

    def byte(self, value):
        if self._bytes is None:
            self._bytes = {self.trie().decode_bytes([id]): id for id in range(len(self.tokenizer))}
        return self._bytes[bytes([value])]

    def bytewise(self, text):
        """One token a byte, but for the added tokens."""
        added = self.tokenizer.get_added_vocab()
        parts = re.split(f"({'|'.join(map(re.escape, added))})", text)
        return [id for part in parts for id in ([added[part]] if part in added else self.spell(part))]

    def trie(self):
        if self._trie is None:
            self._trie = from_tokenizer(self.tokenizer)
        return self._trie

    def allows(self, grammar, ids, ends=()):
        """Whether `ids` are a whole sentence of the grammar, as they are or with one of the tokens `ends`."""
        if any(self.allows(grammar, [*ids, end]) for end in ends):
            return True
        matcher = LLMatcher(self.trie(), grammar, log_level=0, limits=LIMITS)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.try_consume_tokens(list(ids)) == len(ids) and matcher.is_accepting()

    async def sample(self, request):
        self.requests.append(request)
        sample = self.samples.popleft() if self.samples else self.respond(request)
        steps = self._steps(sample, request.params)
        cached = max((_shared(request.prompt[:-1], earlier) for earlier in self._served), default=0)
        self.running += 1
        try:
            sent, batch = [], []
            for position, step in enumerate(steps):
                if isinstance(step, BaseException):
                    raise step
                if isinstance(step, Pause):
                    step.reached.set()
                    await step.resume.wait()
                    continue
                batch.append(step)
                full = len(sent) + len(batch) == request.params.max_tokens
                finish = "stop" if step in request.params.stop_ids else "length" if full else None
                if finish:
                    self._served.append((*request.prompt, *sent, *batch[:-1]))
                if finish or len(batch) == self.chunk or not isinstance(steps[position + 1], int):
                    await asyncio.sleep(0)
                    yield self._chunk(request, batch, cached, finish)
                    sent, batch = sent + batch, []
                if finish:
                    return
        finally:
            self.running -= 1

    def _steps(self, sample, params):
        steps = []
        for part in sample if isinstance(sample, list | tuple) else [sample]:
            steps += (
                self.tokenizer.encode(part, add_special_tokens=False) if isinstance(part, str) else [part]
            )
        ids = [step for step in steps if isinstance(step, int) and step not in params.stop_ids]
        fails = any(isinstance(step, BaseException) for step in steps)
        ends = [step for step in steps if step in params.stop_ids][:1] or params.stop_ids
        if params.grammar and not fails and not self.allows(params.grammar, ids):
            ends = [end for end in ends if self.allows(params.grammar, [*ids, end])]
            if not ends:
                raise SamplerError(f"the grammar forbids {self.tokenizer.decode(ids)!r}")
        return [*steps, *ends[:1]]

    def _chunk(self, request, ids, cached, finish):
        logprobs = tuple(-(1 + id % 7) / 8 for id in ids)
        count = request.params.top_logprobs
        top = tuple(
            tuple((id + k, lp - k) for k in range(count)) for id, lp in zip(ids, logprobs, strict=True)
        )
        return SampleChunk(tuple(ids), logprobs, self.version, cached, finish, top if count else ())


def _shared(left, right):
    return next(
        (at for at, (a, b) in enumerate(zip(left, right, strict=False)) if a != b), min(len(left), len(right))
    )


def xml_call(name, **values):
    """A call as Qwen3.5 writes it. Each value stands as `str` gives it."""
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def llama_call(name, **values):
    """A call as the templates of Llama 3.1 and 3.2 write it."""
    return json.dumps({"name": name, "parameters": values}, ensure_ascii=False)


def json_call(name, **values):
    """A call as Qwen3, Qwen2.5 and the built-in template write it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': values}, ensure_ascii=False)}\n</tool_call>"


def harmony_call(name, **values):
    """A call as gpt-oss samples it, from its channel on, and without the token that ends it."""
    arguments = json.dumps(values, ensure_ascii=False)
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}"


def gemma_call(name, **values):
    """A call as Gemma 4 writes it."""
    return f"<|tool_call>call:{name}{_gemma_value(values)}<tool_call|>"


def _gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma_value, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)
