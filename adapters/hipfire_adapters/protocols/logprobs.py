"""Logprobs in the form that Chat Completions and Responses share."""

from hipfire_adapters.dialects.codec import Codec
from hipfire_adapters.history.observation import Observation
from hipfire_adapters.pipeline.events import Tokens
from hipfire_adapters.protocols.fields import Json


def logprob_entries(codec: Codec, sample: Observation | Tokens, as_ids: bool = False) -> list[Json]:
    """One entry for each sampled token, including the reasoning, the tags and the stop token.

    `as_ids` names a token as "token_id:ID".
    """

    def entry(token: int, logprob: float) -> Json:
        spelled = codec.bytes(token)
        name = f"token_id:{token}" if as_ids else spelled.decode(errors="replace")
        return {"token": name, "logprob": logprob, "bytes": list(spelled)}

    top_logprobs = sample.top_logprobs or [()] * len(sample.ids)
    return [
        entry(token, logprob) | {"top_logprobs": [entry(*alternative) for alternative in alternatives]}
        for token, logprob, alternatives in zip(sample.ids, sample.logprobs, top_logprobs, strict=True)
    ]
