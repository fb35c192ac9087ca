"""A pipeline over a scripted sampler, spoken to in Chat Completions' JSON."""

import json
from functools import cache

from hipfire_adapters.common.records import Caller
from hipfire_adapters.pipeline.pipeline import Pipeline
from hipfire_adapters.protocols import chat
from hipfire_adapters.settings import Settings
from tests.support.scripted import ScriptedSampler, gemma_call, harmony_call, json_call, llama_call, xml_call
from tests.support.tokenizer import make_tokenizer

QWENS = ("qwen3.5", "qwen3", "qwen2.5")
FAMILIES = (*QWENS, "smollm2")
LATER_QWENS = ("qwen3.6", "qwen3.8")
LLAMAS = ("llama3.1", "llama3.2")
CHANNELLED = ("gpt-oss", "gemma4")  # These reason on a channel, and end calls with a token of their own.
NEXT_MESSAGE = "<|end|><|start|>assistant"  # Between two of Harmony's messages.
LLAMA_DATE = {"date_string": "26 Jul 2024"}  # What is served in place of today's date.

shared_tokenizer = cache(make_tokenizer)


def tool(name, /, strict=None, required=None, **properties):
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties] if required is None else required,
    }
    function = {"name": name, "description": f"The {name} tool.", "parameters": schema}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TOOLS = [tool("stock", sku=STRING), tool("wipe", id=INTEGER), tool("ping")]


def user(text):
    return {"role": "user", "content": text}


def result(call, text="ok", **fields):
    return {"role": "tool", "tool_call_id": call["id"], "content": text, **fields}


def answered(message, *texts):
    """An assistant message, and a result for each of its calls."""
    calls = message["tool_calls"]
    return [
        message,
        *(result(call, text) for call, text in zip(calls, texts or ["ok"] * len(calls), strict=True)),
    ]


def calls_of(choice):
    functions = [call["function"] for call in choice["message"].get("tool_calls", ())]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def without(message, *keys):
    return {key: value for key, value in message.items() if key not in keys}


def sequence(choice):
    return choice["prompt_token_ids"] + choice["token_ids"]


def extends(later, earlier):
    """Whether a choice's prompt begins with all that an earlier choice was served and sampled."""
    return later["prompt_token_ids"][: len(sequence(earlier))] == sequence(earlier)


def history(choice):
    return choice["hipfire"]["history"], choice["hipfire"]["history_reason"]


class Dialogue:
    def __init__(self, family="qwen3.5", *, tokenizer=None, sampler=None, settings=None, **pipeline):
        self.family = family
        self.tokenizer = tokenizer or shared_tokenizer(family)
        self.sampler = ScriptedSampler(self.tokenizer, **(sampler or {}))
        self.pipeline = Pipeline(
            self.tokenizer, self.sampler, settings=Settings(**(settings or {})), **pipeline
        )
        self.dialect = self.pipeline.describe()["dialect"]
        spellings = {"xml": xml_call, "llama": llama_call, "harmony": harmony_call, "gemma4": gemma_call}
        self.call = spellings.get(self.dialect, json_call)

    def calls(self, *calls):
        """The rest of a sample that makes these calls."""
        if self.dialect == "harmony":
            return NEXT_MESSAGE.join(calls) + "<|call|>"
        return "".join(calls) + "<|tool_response>" if self.dialect == "gemma4" else "\n".join(calls)

    def answer(self, text="Done."):
        """The rest of a sample that gives this answer."""
        return f"<|channel|>final<|message|>{text}" if self.dialect == "harmony" else text

    def think(self, thought="Let me see."):
        """The start of a sample, as this family writes its reasoning, if it has any."""
        if not self.pipeline.describe()["reasoning"]:
            return ""
        if self.dialect == "harmony":
            return f"<|channel|>analysis<|message|>{thought}{NEXT_MESSAGE}"
        if self.dialect == "gemma4":
            return f"<|channel>thought\n{thought}\n<channel|>"
        return ("<think>\n" if self.family == "qwen3" else "") + f"{thought}\n</think>\n\n"

    def request(self, messages, *, session=None, tenant="", retry=False, **body):
        body = {"model": "m", "messages": messages, "tools": TOOLS} | body
        return chat.parse(body, Caller(tenant, session, retry))

    async def send(self, messages, *samples, **body):
        """The whole reply. A sample that a refusal leaves unused is dropped."""
        self.sampler.say(*samples)
        try:
            return await chat.complete(self.pipeline, self.request(messages, **body))
        except Exception:
            self.sampler.samples.clear()
            raise

    async def ask(self, messages, sample=None, **body):
        """The one choice of a reply."""
        sample = self.think() + self.answer() if sample is None else sample
        return (await self.send(messages, sample, **body))["choices"][0]

    def stream(self, messages, *samples, **body):
        self.sampler.say(*samples)
        return chat.stream(self.pipeline, self.request(messages, stream=True, **body))

    def observation(self, choice, tenant=""):
        extension = choice["hipfire"]
        seen = self.pipeline.observations(extension["session"], tenant=tenant)
        return next(observation for observation in seen if observation.id == extension["observation"])

    def prompt(self, choice):
        return self.tokenizer.decode(choice["prompt_token_ids"])

    def stock_ids(self, messages, tools=TOOLS, **args):
        """What transformers makes of a conversation."""
        messages = json.loads(json.dumps(messages))
        for message in messages:
            message["content"] = message["content"] or ""
            if self.dialect == "harmony" and message.get("reasoning_content"):
                message["thinking"] = message["reasoning_content"]
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        if self.family in LLAMAS:
            args = LLAMA_DATE | args
        return self.tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, return_dict=False, **args
        )


def join(chunks):
    """Streamed chunks as the choices of a whole reply."""
    choices = {}
    for part in (part for chunk in chunks for part in chunk["choices"]):
        blank = {
            "index": part["index"],
            "message": {"content": None},
            "token_ids": [],
            "logprobs": {"content": []},
        }
        choice = choices.setdefault(part["index"], blank)
        for key, value in part["delta"].items():
            before = choice["message"].get(key) or type(value)()
            if key == "tool_calls":
                assert [call["index"] for call in value] == [len(before)]
                value = [without(call, "index") for call in value]
            choice["message"][key] = before + value
        choice["token_ids"] += part.get("token_ids", [])
        choice["logprobs"]["content"] += (part["logprobs"] or {"content": []})["content"]
        choice |= {
            key: part[key] for key in ("finish_reason", "hipfire", "prompt_token_ids") if part.get(key)
        }
    return list(choices.values())
