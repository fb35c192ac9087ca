"""Replies that are replayed in step get the masks that each would get alone."""

import numpy as np
import pytest

from art_hipfire.models.masks import GrammarMasks
from art_hipfire.train import grammar_replay
from art_hipfire.train.grammar_replay import GrammarReply, replay_grammars
from tests.support.networks import tokenizer_of

GRAMMARS = ["start: /[a-z ]*/", 'start: "count: " /[0-9]+/ "!"']


@pytest.fixture
def masks(checkpoint):
    tokenizer = tokenizer_of(checkpoint())
    return GrammarMasks(tokenizer, len(tokenizer)), (tokenizer.eos_token_id,)


def draw(masks, stop_ids, grammar, length, rng):
    """A random reply, with the choices that one matcher gave on the way."""
    matcher = masks.start(grammar, stop_ids)
    ids, seen = [], []
    while len(ids) < length and not set(ids) & set(stop_ids):
        token = choices = matcher.choices()
        if not isinstance(choices, int):
            token = int(rng.choice(np.flatnonzero(np.unpackbits(choices.view(np.uint8), bitorder="little"))))
        matcher.take(token)
        ids.append(token)
        seen.append(choices)
    return GrammarReply(grammar, stop_ids, tuple(ids)), seen


def test_replies_of_any_length_and_grammar_replay_together(masks, monkeypatch):
    monkeypatch.setattr(grammar_replay, "_TOGETHER", 3)
    rng = np.random.default_rng(0)
    lengths = [0, 1, 1, 1, 30, 2, 17, 9, 30]
    drawn = dict(draw(*masks, grammar, length, rng) for length in lengths for grammar in GRAMMARS)
    replayed = replay_grammars(masks[0], [*drawn, *drawn])
    assert replayed.keys() == drawn.keys()
    for reply, expected in drawn.items():
        assert len(replayed[reply]) == len(expected) and all(map(np.array_equal, replayed[reply], expected))
    found = [mask for own in replayed.values() for mask in own if not isinstance(mask, int)]
    assert 1 < len({id(mask) for mask in found}) == len({mask.tobytes() for mask in found}) < len(found)


@pytest.mark.parametrize("token", [-1, 10**7])
def test_a_token_outside_the_vocabulary_is_refused(masks, token):
    with pytest.raises(ValueError, match="not one that its grammar allows"):
        replay_grammars(masks[0], [GrammarReply(GRAMMARS[0], masks[1], (token,))])
