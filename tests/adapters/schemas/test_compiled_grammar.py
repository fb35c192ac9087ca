"""A pattern with more states than llguidance's lexer holds fails no sample, and changes no mask."""

from random import Random

import numpy as np
import pytest
import torch
from llguidance import LLParserLimits

from art_hipfire.models import masks
from hipfire_adapters.dialects.grammar import start_rules
from hipfire_adapters.dialects.reasoning import ThinkTags
from hipfire_adapters.sampling import InvalidSampleError
from hipfire_adapters.schemas import lark
from hipfire_adapters.schemas.patterns import translate
from tests.support.tokenizer import make_tokenizer

TERMINAL = translate("[a-m].{40}$", in_json=False)


def letters(seed, count):
    return "".join(Random(seed).choices("az", k=count))


@pytest.fixture(scope="module")
def tokenizer():
    return make_tokenizer()


@pytest.fixture
def start_with_room_for(tokenizer, monkeypatch):
    """For a limit on the lexer's states, gives a function that starts walks through one grammar."""

    def starter(states):
        monkeypatch.setattr(masks, "LIMITS", LLParserLimits(max_lexer_states=states))
        compiler = masks.GrammarMasks(tokenizer, len(tokenizer))
        return lambda: compiler.start(f"start: {TERMINAL}", (tokenizer.eos_token_id,))

    return starter


def masks_along(walks, texts):
    """Advances the walks in turn, as a batch does."""
    seen = []
    for tokens in zip(*texts, strict=False):
        seen += [walk.choices() for walk in walks]
        for walk, token in zip(walks, tokens, strict=True):
            walk.take(token)
    return np.stack(seen)


def test_samples_outlive_a_full_lexer_with_the_same_masks(tokenizer, start_with_room_for, monkeypatch):
    texts = [tokenizer.encode(letters(seed, 150)) for seed in range(3)]
    start = start_with_room_for(1_000_000)
    expected = masks_along([start() for _ in texts], texts)
    assert len(np.unique(expected, axis=0)) > 1, "the stop token is allowed only at times"

    start = start_with_room_for(1_000)
    for _ in range(2):  # the second batch starts on the lexer that the first one left
        assert np.array_equal(masks_along([start() for _ in texts], texts), expected)

    monkeypatch.setattr(masks, "lexer_failed", lambda _: False)
    with pytest.raises(InvalidSampleError, match="too many states"):
        masks_along([start() for _ in texts], texts)


def test_a_text_too_long_for_an_empty_lexer_fails_only_its_own_sample(tokenizer, start_with_room_for):
    start = start_with_room_for(1_000)
    with pytest.raises(InvalidSampleError, match="too many states"):
        masks_along([start()], [tokenizer.encode(letters(0, 3_000))])
    short = tokenizer.encode(letters(1, 50))
    assert len(masks_along([start()], [short])) == len(short)


def test_a_token_that_the_grammar_forbids_still_fails(tokenizer, start_with_room_for):
    with pytest.raises(InvalidSampleError, match="the grammar failed"):
        start_with_room_for(1_000)().take(tokenizer.convert_tokens_to_ids("<|im_start|>"))


def test_a_full_lexer_changes_no_later_verdict_on_a_value():
    for seed in range(3):  # together, these fill the lexer
        assert lark.rejects(TERMINAL, letters(seed, 10_000) + "z" * 41)
    assert not lark.rejects(TERMINAL, letters(3, 50_000) + "a" * 41)  # this fills it alone
    assert not lark.rejects(TERMINAL, "a" * 41)
    assert lark.rejects(TERMINAL, "z" * 41)


@pytest.mark.parametrize("fewest_for_threads", [1, 100])
def test_a_batch_advances_as_its_walks_do_alone(tokenizer, monkeypatch, fewest_for_threads):
    """On several compiled copies, with lexers that fill up, and beside a walk that fails."""
    texts = [tokenizer.encode(letters(seed, 150)) for seed in range(5)]
    monkeypatch.setattr(masks, "LIMITS", LLParserLimits(max_lexer_states=1_000))
    monkeypatch.setattr(masks, "_THREADS", 3)
    monkeypatch.setattr(masks, "_FEWEST_FOR_THREADS", fewest_for_threads)
    monkeypatch.setattr(masks, "_MATCHERS_PER_COPY", 1)
    compiler = masks.GrammarMasks(tokenizer, len(tokenizer))

    def start():
        return compiler.start(f"start: {TERMINAL}", (tokenizer.eos_token_id,))

    expected = masks_along([start() for _ in texts], texts)
    walks = [start() for _ in texts]
    assert len({id(walk._grammar) for walk in walks}) == 3
    forbidden = tokenizer.convert_tokens_to_ids("<|im_start|>")
    seen = [walk.choices() for walk in walks]
    for tokens in zip(*texts, strict=False):
        *allowed, error = compiler.advance([*walks, start()], [*tokens, forbidden])
        assert isinstance(error, InvalidSampleError) and "the grammar failed" in str(error)
        seen += allowed
    assert np.array_equal(np.stack(seen)[: len(expected)], expected)


@pytest.mark.parametrize("fewest_for_threads", [1, 100])
def test_reasoning_reuses_its_mask_and_changes_none(tokenizer, monkeypatch, fewest_for_threads):
    """Random walks, many of whose tokens are parts of characters, beside walks that compute every mask."""
    monkeypatch.setattr(masks, "_FEWEST_FOR_THREADS", fewest_for_threads)
    end = tokenizer.convert_tokens_to_ids("</think>")
    rules = start_rules(ThinkTags("<think>", "</think>"), "open", False, {"</think>": end}, None)
    grammar = "\n".join([*rules, f'action: "a call" /[a-z]*/ <[{end}]> /[0-9]{{200}}/'])
    stop_ids = (tokenizer.eos_token_id,)
    compiler = masks.GrammarMasks(tokenizer, len(tokenizer))
    walks = [compiler.start(grammar, stop_ids) for _ in range(4)]
    plain_walks = [compiler.start(f"// No shortcut.\n{grammar}", stop_ids) for _ in walks]
    rng = Random(0)
    found = [walk.choices() for walk in walks]
    skipped = 0
    for step in range(120):
        tokens = []
        for number, (choices, plain) in enumerate(zip(found, plain_walks, strict=True)):
            assert np.array_equal(choices, plain.choices())
            if isinstance(choices, int):
                token = choices
            elif step >= 30 * number and masks.allows(choices, end):
                token = end
            else:
                token = rng.choice([x for x in range(len(tokenizer)) if masks.allows(choices, x)])
            assert plain.is_moved_by(token)
            skipped += not walks[number].is_moved_by(token)
            plain.take(token)
            tokens.append(token)
        found = compiler.advance(walks, tokens)
    assert 30 < skipped < 170, "of the 180 tokens of reasoning, those that split a character are not skipped"

    walk = compiler.start(grammar, stop_ids)
    compiler.advance([walk], tokenizer.encode("a"))
    (error,) = compiler.advance([walk], [tokenizer.convert_tokens_to_ids("<|im_start|>")])
    assert isinstance(error, InvalidSampleError)


@pytest.mark.parametrize(
    "grammar",
    [
        'start: text "a" | "b"\ntext: /(?s:.*)/? <[7]>\nx: "x"',
        'start: text "a"\ntext: /(?s:.*)/? <[7]>\n | "b" <[8]>',
        'start: "a" text\ntext: /(?s:.*)/? <[7]>\nx: "x"',
        'start: text\ntext: /(?s:.*)/? <[7]>\nx: "x"\n%ignore " "',
    ],
)
def test_only_text_that_is_free_from_the_start_is_an_opening(grammar):
    assert lark.end_of_opening_text(grammar) is None


def test_rows_that_share_a_mask_each_get_it(device):
    first, second = np.arange(6, dtype=np.int32).reshape(2, 3)
    stacked = masks.stack([first, None, second, first, None], torch.device(device))
    assert stacked.tolist() == [[0, 1, 2], [-1] * 3, [3, 4, 5], [0, 1, 2], [-1] * 3]
