"""The n-gram index: what it drafts from, whose text it never uses, and the bounds on its work and memory."""

import random
import weakref

import pytest

from art_hipfire.engine.sequence import Sequence
from art_hipfire.engine.speculation import ngram_index
from art_hipfire.engine.speculation.ngram_index import KINDS, NgramIndex
from hipfire_adapters.sampling import SampleRequest, SamplingParams


def text(count, seed=0):
    """Tokens that occur once, and in no text of another seed."""
    return random.Random(seed).sample(range(seed * 10_000, (seed + 1) * 10_000), count)


def sequence_of(prompt, output=(), tenant=""):
    request = SampleRequest("model", tuple(prompt), SamplingParams(max_tokens=200), tenant)
    return grow(Sequence(request, None, 1 << 20, print), output)


def grow(sequence, tokens):
    sequence.buffer[sequence.length :][: len(tokens)] = tokens
    sequence.length += len(tokens)
    return sequence


def drafts(index, *sequences, count=4):
    tokens, lengths, kinds = index.lookup(list(sequences), count)
    assert tokens.shape == (len(sequences), count) and tokens.dtype == "int32"
    assert ((kinds > 0) == (lengths > 0)).all() and (kinds < KINDS).all()
    return [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)]


@pytest.fixture
def indexed(monkeypatch):
    """How many positions each write to a table has entered."""
    counts = []
    enter = NgramIndex._enter
    monkeypatch.setattr(NgramIndex, "_enter", lambda *args: (counts.append(len(args[1])), enter(*args)))
    return counts


@pytest.mark.parametrize("pace", [1, 5, 40])
def test_a_copy_of_the_prompt_is_drafted_at_every_position(pace):
    prompt = text(150)
    index = NgramIndex()
    sequence = sequence_of(prompt)
    assert drafts(index, sequence) == [[]] and drafts(index) == []
    for end in range(pace, 140, pace):
        assert drafts(index, grow(sequence, prompt[end - pace : end])) == [prompt[end : end + 4]]


def test_the_longest_match_wins_and_has_a_higher_kind():
    prompt = [1, 2, 3, 4, 50, 51, 9, 4, 60, 61]
    long, short = sequence_of(prompt, [1, 2, 3, 4]), sequence_of(prompt, [8, 9, 4])
    tokens, _, kinds = NgramIndex().lookup([long, short], 2)
    assert tokens.tolist() == [[50, 51], [60, 61]] and kinds[0] > kinds[1]


def test_neither_a_placeholder_nor_an_unverified_draft_is_read():
    index = NgramIndex()
    ahead = sequence_of([1], [2, 3, 4])
    ahead.buffer[ahead.length :] = 99
    behind = sequence_of([1], [2])
    for sequence in (ahead, behind):
        sequence.append_placeholder(-5)
    assert drafts(index, ahead, behind) == [[], [3, 4]]
    index.finish(ahead)
    assert drafts(index, behind) == [[3, 4]]


def test_one_stray_rollout_does_not_outvote_several():
    prompt, usual, stray = text(30), text(9, 1), text(9, 2)
    index = NgramIndex()
    for output in (usual, usual, usual, stray):
        index.finish(sequence_of(prompt, [49_999, *output]))
        drafts(index, sequence_of([49_998]))
    assert drafts(index, sequence_of(prompt, [49_999])) == [usual[:4]]
    for _ in range(3):
        index.finish(sequence_of(prompt, [49_999, *stray]))
    assert drafts(index, sequence_of(prompt, [49_999])) == [stray[:4]]


@pytest.mark.parametrize("salts_collide", [False, True])
@pytest.mark.parametrize("finished", [False, True])
def test_only_a_tenants_own_text_is_drafted(finished, salts_collide, monkeypatch):
    if salts_collide:
        monkeypatch.setattr(ngram_index, "hash", lambda tenant: 0, raising=False)
    prompt, secret = text(30), text(20, 1)
    index = NgramIndex()
    owner = sequence_of(prompt, secret, "a")
    index.lookup([owner], 4)
    if finished:
        index.finish(owner)
    others = [sequence_of(prompt, secret[:2], tenant) for tenant in ("a", "b", "a/salt", "")]
    assert drafts(index, *others) == [secret[2:6], [], [], []]


def test_a_shared_prompt_is_indexed_once_and_a_bounded_part_in_each_lookup(indexed):
    prompt = text(5000)
    index = NgramIndex()
    index.finish(sequence_of(prompt))
    assert not indexed
    siblings = [sequence_of([*prompt, *text(20, seed)], prompt[:3]) for seed in range(1, 9)]
    total = 0
    for _ in range(6):
        found = drafts(index, *siblings)
        assert sum(indexed) <= 2 * ngram_index._BACKLOG_TOKENS
        total += sum(indexed)
        indexed.clear()
    assert found == [prompt[3:7]] * 8 and total < 1.2 * len(prompt)


def test_the_oldest_finished_sequences_are_dropped_and_their_text_can_come_back(monkeypatch):
    monkeypatch.setattr(ngram_index, "_KEPT_TOKENS", 1000)
    index = NgramIndex()
    for seed in range(5):
        index.finish(sequence_of(text(100, seed)))
        drafts(index, sequence_of([99_999]))
    starts = [sequence_of([99_999], text(100, seed)[:3]) for seed in (0, 4)]
    assert drafts(index, *starts) == [[], text(100, 4)[3:7]]
    assert drafts(index, sequence_of(text(100), text(100)[40:45])) == [text(100)[45:49]]


def test_no_sequence_is_kept_alive():
    index = NgramIndex()
    finished, aborted = sequence_of(text(30)), sequence_of(text(30, 1))
    drafts(index, finished, aborted)
    index.finish(finished)
    references = [weakref.ref(x) for sequence in (finished, aborted) for x in (sequence, sequence.buffer)]
    del finished, aborted
    assert not any(reference() is not None for reference in references)
    assert drafts(index, sequence_of(text(30)[:3]), sequence_of(text(30, 1)[:3])) == [text(30)[3:7], []]
