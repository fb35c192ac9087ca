"""Prefix-tree logprobs and gradients, against flat sequences through transformers and PEFT."""

import random
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from art_hipfire.common.cancellation import JobCancelled, cancellable
from art_hipfire.models.formats.checkpoint import plain_name
from art_hipfire.models.reshaping import Reshaping, Truncation
from art_hipfire.train import activations
from art_hipfire.train import logprob_model as scorer_module
from art_hipfire.train.samples import TurnTokens, chain
from tests.support.checkpoints import ARCHITECTURES, build_checkpoint
from tests.support.networks import (
    DTYPES,
    network_of,
    random_adapter,
    random_tokens,
    reference_logits,
    reference_of,
    scorer_of,
    token_grammar,
    tokenizer_of,
    without_unused,
)

RANGES = (range(5, 6), range(10, 20), range(7, 8), range(30, 99), range(8, 9))
GRAMMAR = token_grammar(RANGES)


def forest(end):
    """Two prompts, forks closer together than the convolution is wide, a repeat and a rebuilt history."""
    prompt, other, result = random_tokens(70, 1), random_tokens(9, 2), random_tokens(6, 3)
    first = TurnTokens(prompt, (1, 2, 3, 4, 5, 6))
    call = TurnTokens(prompt, (5, 12, 7, 40, 8, end), 1.5, GRAMMAR, (end,))
    return [
        [first, TurnTokens(prompt + first.ids + result, random_tokens(67, 4))],
        [first, TurnTokens(prompt + first.ids + result, random_tokens(3, 5), 0.5)],
        [first, TurnTokens(prompt + first.ids[:3] + result, random_tokens(5, 6))],
        [first],
        [TurnTokens(prompt, (1, 9, 9), 0.7)],
        [TurnTokens(prompt, (1, 2, 9, 9))],
        [call, TurnTokens(prompt + call.ids + result, (4, end))],
        [TurnTokens(prompt, (5, 12, 7, 41, 8, end), 1.5, GRAMMAR, (end,))],
        [TurnTokens(prompt[:1], (3, 3))],
        [TurnTokens(other, random_tokens(20, 7))],
    ]


def loss(episode, logprobs, entropy, *_):
    """Not linear, and different for each token of each episode."""
    weights = torch.randn(len(logprobs), generator=torch.Generator().manual_seed(episode))
    return (weights * logprobs).sum() + 0.1 * logprobs.mean() ** 2 + (weights.flip(0) * entropy).sum()


def flat_scores(model, sample):
    logits = reference_logits(model, sample.prompt + sample.ids)[len(sample.prompt) - 1 : -1]
    logits = without_unused(logits, model.config.name_or_path)
    bias = torch.zeros_like(logits)
    if sample.grammar:
        bias.fill_(-torch.inf)
        for row, allowed in zip(bias, [*RANGES, sample.stop_ids], strict=True):
            row[list(allowed)] = 0
    table = (logits / sample.temperature + bias).log_softmax(-1)
    entropy = -(table.exp() * table.nan_to_num(neginf=0)).sum(1)
    return torch.stack([table[range(len(sample.ids)), sample.ids], entropy])


def flat_backward(model, episodes):
    """Each turn as a sequence of its own. Gives logprobs and entropies, and the gradients under our names."""
    values = [torch.cat([flat_scores(model, sample) for sample in episode], 1) for episode in episodes]
    sum(loss(index, *scores) for index, scores in enumerate(values)).backward()
    return [scores.detach() for scores in values], {
        plain_name(name.removeprefix("base_model.model.").replace(".default", "")): weight.grad
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }


def tree_backward(scorer, episodes, adapter):
    learner = adapter.trainable()
    values = [torch.stack(own[:2]) for own in scorer.backward(scorer.prepare(episodes), learner, loss)]
    return values, {name: tensor.grad.cpu() for name, tensor in learner.tensors.items()}


def distance(gradients, exact):
    ours, theirs = (torch.cat([x[name].flatten() for name in exact]) for x in (gradients, exact))
    return ((ours - theirs).norm() / theirs.norm()).item()


def assert_gradients_agree(gradients, exact):
    assert gradients.keys() == exact.keys()
    for name, expected in exact.items():
        assert (gradients[name] - expected).norm() < 1e-3 * expected.norm(), name


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture
def episodes(checkpoint):
    return forest(tokenizer_of(checkpoint("qwen3.5")).eos_token_id)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_tree_gradients_agree_with_flat_autograd(checkpoint, name, device, tmp_path):
    assert_tree_agrees_with_peft(checkpoint(name), device, tmp_path)


def assert_tree_agrees_with_peft(folder, device, tmp_path):
    episodes = forest(tokenizer_of(folder).eos_token_id)
    adapter = random_adapter(network_of(folder, device))
    adapter.save(tmp_path, folder)
    expected, exact = flat_backward(reference_of(folder, adapter_folder=tmp_path), episodes)

    values, gradients = tree_backward(scorer_of(folder, device), episodes, adapter)
    torch.testing.assert_close(values, expected, rtol=0, atol=1e-4)
    assert_gradients_agree(gradients, exact)

    _, theirs = flat_backward(reference_of(folder, "bfloat16", tmp_path), episodes)
    _, ours = tree_backward(scorer_of(folder, device, "bfloat16"), episodes, adapter)
    assert distance(ours, exact) <= 1.5 * distance(theirs, exact)


def test_pretrained_gradients_agree_with_flat_autograd(smollm2, device, tmp_path):
    encode = tokenizer_of(smollm2).encode
    prompt = tuple(encode("<|im_start|>user\nName a river.<|im_end|>\n<|im_start|>assistant\n"))
    episodes = [[TurnTokens(prompt, tuple(encode(text)))] for text in ("The Nile is one.", "The Amazon.")]
    adapter = random_adapter(network_of(smollm2, device), size=0.01)
    adapter.save(tmp_path, smollm2)
    expected, exact = flat_backward(reference_of(smollm2, adapter_folder=tmp_path), episodes)
    values, gradients = tree_backward(scorer_of(smollm2, device), episodes, adapter)
    torch.testing.assert_close(values, expected, rtol=0, atol=1e-4)
    assert_gradients_agree(gradients, exact)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["qwen3.5", "llama"])
def test_packing_changes_no_bit(checkpoint, name, dtype, device):
    """Random trees over three tokens, so that they fork everywhere; roots must not leak into each other."""
    folder, rng = checkpoint(name), random.Random(0)
    adapter = random_adapter(network_of(folder, device, dtype))
    stems = [random_tokens(count, count) for count in (1, 2, 30, 150)]
    stems += [stems[3][:127], stems[3][:64] + stems[2]]
    episodes = [
        [
            TurnTokens(
                rng.choice(stems), tuple(rng.choices(range(3), k=rng.randint(1, 9))), rng.choice((0.6, 1.0))
            )
        ]
        for _ in range(30)
    ]
    scorer = scorer_of(folder, device, dtype)
    alone = [scorer.logprobs(scorer.prepare([episode]), adapter)[0] for episode in episodes]
    together = scorer.prepare(episodes)
    assert together.packed_tokens < together.flat_tokens / 3
    assert_equal(scorer.logprobs(together, adapter), alone)
    assert_equal([own.logprobs for own in scorer.backward(together, adapter.trainable(), loss)], alone)

    small_trees = scorer_of(folder, device, dtype, tree_tokens=32)
    apart = small_trees.prepare(episodes[::-1])
    assert apart.packed_tokens > together.packed_tokens
    assert_equal(small_trees.logprobs(apart, adapter)[::-1], alone)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_repeat_exactly_with_or_without_recomputation(
    checkpoint, episodes, dtype, device, monkeypatch
):
    folder = checkpoint("qwen3.5")
    scorer, adapter = scorer_of(folder, device, dtype), random_adapter(network_of(folder, device, dtype))
    rows = scorer.prepare(episodes).packed_tokens

    def run():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            result = tree_backward(scorer, episodes, adapter)
        return result, sum(x.nbytes for x in kept if x.shape[:1] == (rows,))

    first, memory = run()
    assert_equal(run()[0], first)
    monkeypatch.setattr(activations, "_budget", lambda *_: 0)
    recomputed, less_memory = run()
    assert_equal(recomputed, first)
    assert less_memory < memory / 4


def test_gradients_add_up_over_trees_and_calls(checkpoint, episodes, device):
    folder = checkpoint("qwen3.5")
    adapter = random_adapter(network_of(folder, device))
    _, whole = tree_backward(scorer_of(folder, device), episodes, adapter)
    scorer, learner = scorer_of(folder, device, tree_tokens=8), adapter.trainable()
    for _ in range(2):
        scorer.backward(scorer.prepare(episodes), learner, loss)
    assert_gradients_agree({name: x.grad.cpu() / 2 for name, x in learner.tensors.items()}, whole)


def test_turns_that_hold_only_what_they_add_give_the_same_bits(checkpoint, episodes, device):
    folder = checkpoint("qwen3.5")
    scorer = scorer_of(folder, device)
    adapter = random_adapter(network_of(folder, device))
    # Two conversations of one episode take turns.
    episodes.append([episodes[0][0], episodes[6][0], episodes[0][1], episodes[6][1]])
    chained = [chain(episode) for episode in episodes]
    assert [sample.follows for sample in chained[-1]] == [None, None, 0, 1]
    assert [sample.follows for sample in chained[2]] == [None, None]  # a rebuilt history
    values, gradients = tree_backward(scorer, chained, adapter)
    whole_values, whole_gradients = tree_backward(scorer, episodes, adapter)
    assert_equal(values, whole_values)
    assert_gradients_agree(gradients, whole_gradients)
    assert scorer.prepare(chained).sequences == scorer.prepare(episodes).sequences


def test_preparing_a_long_episode_takes_memory_in_proportion_to_its_turns(checkpoint):
    scorer = scorer_of(checkpoint("llama"), "cpu")

    def turns(count):
        history = ()
        for turn in range(count):
            sample = TurnTokens(history + random_tokens(30, turn), random_tokens(5, -turn))
            history = sample.prompt + sample.ids
            yield sample

    def peak_bytes(count):
        tracemalloc.start()
        try:
            scorer.prepare([chain(turns(count))])
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak_bytes(2)  # what is set up once
    assert peak_bytes(200) < 12 * peak_bytes(20)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_cancelled_pass_stops_before_the_first_layer_has_a_gradient(
    checkpoint, episodes, device, phase, monkeypatch
):
    folder = checkpoint("qwen3.5")
    scorer = scorer_of(folder, device)
    learner = random_adapter(network_of(folder, device)).trainable()
    batch = scorer.prepare(episodes)
    stop_request = threading.Event()
    head_gradient = scorer_module.head.gradient

    def stop_after_the_head(*arguments):
        assert phase == "backward"
        gradient = head_gradient(*arguments)
        stop_request.set()
        return gradient

    monkeypatch.setattr(scorer_module.head, "gradient", stop_after_the_head)
    if phase == "forward":
        stop_request.set()
    with cancellable(stop_request), pytest.raises(JobCancelled):
        scorer.backward(batch, learner, loss)
    assert all(tensor.grad is None for name, tensor in learner.tensors.items() if ".layers.0." in name)


def test_an_id_without_a_token_has_no_loss_and_is_refused_as_a_target(checkpoint):
    """Another server may draw such an id."""
    folder = checkpoint("qwen3.5")
    scorer = scorer_of(folder, "cpu")
    unused = len(tokenizer_of(folder))
    batch = scorer.prepare([[TurnTokens((1, 2), (3, unused, 4))]])
    assert batch.free[0].tolist() == [True, False, True]
    assert scorer.logprobs(batch, None)[0].isfinite().all()
    with pytest.raises(ValueError, match=f"id {unused} has no token"):
        scorer.prepare_targets([(np.array([1, 2], np.int32), np.array([2, unused]))])


def test_forced_tokens_have_no_logprob_and_no_gradient(checkpoint, episodes, device):
    folder = checkpoint("qwen3.5")
    scorer, learner = scorer_of(folder, device), random_adapter(network_of(folder, device)).trainable()
    batch = scorer.prepare(episodes[7:8])
    assert batch.free[0].tolist() == [False, True, False, True, False, False]
    (scores,) = scorer.backward(batch, learner, lambda _, *scores: sum(scores)[~batch.free[0]].sum())
    assert ((torch.stack(scores) != 0) == batch.free[0]).all()
    assert not any(tensor.grad.any() for tensor in learner.tensors.values())


def test_episodes_with_nothing_to_train_keep_their_places(checkpoint, device):
    folder = checkpoint("qwen3.5")
    scorer, end = scorer_of(folder, device), tokenizer_of(folder).eos_token_id
    forced = TurnTokens((1, 2), (5, end), grammar=token_grammar(RANGES[:1]), stop_ids=(end,))
    free = TurnTokens((1, 2), (3,))
    (alone,) = scorer.logprobs(scorer.prepare([[free]]), None)
    values = scorer.logprobs(scorer.prepare([[], [forced], [TurnTokens((1,), ())], [forced, free]]), None)
    assert [x.tolist() for x in values] == [[], [0, 0], [], [0, 0, alone.item()]]
    assert scorer.logprobs(scorer.prepare([]), None) == []


def test_a_batch_counts_its_sequences_and_what_sharing_saves(checkpoint, episodes):
    scorer = scorer_of(checkpoint("qwen3.5"), "cpu")
    assert scorer.prepare(episodes).sequences == [1, 1, 2, 1, 1, 1, 1, 1, 1, 1]
    prompt = random_tokens(100)
    group = scorer.prepare([[TurnTokens(prompt, (member,) * 10)] for member in range(8)])
    assert group.flat_tokens == 8 * 110
    assert group.packed_tokens == 100 + 8 * 9  # a last token is only a target


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        (TurnTokens((), (1,)), "prompt"),
        (TurnTokens((1,), (1 << 20,)), "token id"),
        (TurnTokens((-1,), (1,)), "token id"),
        (TurnTokens((1,) * 8192, (1,)), "context"),
        (TurnTokens((1,), (1,), float("nan")), "temperature"),
        (TurnTokens((1,), (6,), 1.0, GRAMMAR, (1000,)), "grammar"),
        (TurnTokens((1,), (5, 20), 1.0, GRAMMAR, (1000,)), "grammar"),
    ],
)
def test_a_sample_that_cannot_have_been_drawn_is_refused(checkpoint, sample, cause):
    with pytest.raises(ValueError, match=cause):
        scorer_of(checkpoint("qwen3.5"), "cpu").prepare([[sample]])


class LogitRows(TorchDispatchMode):
    """Notes the height of each [rows, vocab] tensor that an operation makes, and the most rows alive."""

    def __init__(self, network):
        super().__init__()
        self.network, self.heights = network, []
        self.alive = weakref.WeakKeyDictionary()
        self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        wide = isinstance(out, torch.Tensor) and out.ndim == 2 and out.shape[1] == self.network.config.vocab
        if wide and not func.is_view:
            self.heights.append(len(out))
            self.alive[out.untyped_storage()] = len(out)
            self.peak = max(self.peak, sum(self.alive.values()))
        return out


def test_logits_are_made_for_trained_rows_only_in_chunks_that_are_not_kept(device, tmp_path, monkeypatch):
    vocab = 4096
    folder = str(build_checkpoint("llama", tmp_path, vocab_size=vocab))
    network, scorer = network_of(folder, device), scorer_of(folder, device)
    episodes = [[TurnTokens(random_tokens(1900), random_tokens(100, 1))]]
    adapter, kept = random_adapter(network), []
    with LogitRows(network) as unchunked:
        expected, whole = tree_backward(scorer, episodes, adapter)
    assert 100 <= max(unchunked.heights) <= 128

    monkeypatch.setitem(scorer_module.head._CHUNK_LOGITS, device, 32 * vocab)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x)
    with LogitRows(network) as chunked, hooks:
        values, gradients = tree_backward(scorer, episodes, adapter)
    assert max(chunked.heights) == 32
    assert kept and not any(shape[-1:] == (vocab,) for shape in kept)
    assert_equal(values, expected)
    assert_gradients_agree(gradients, whole)


@pytest.mark.parametrize("reshaping", [None, Reshaping(Truncation(top_p=0.9), 1.0)], ids=["plain", "top_p"])
def test_entropy_and_reshaping_keep_no_logits_beyond_their_chunk(checkpoint, device, reshaping, monkeypatch):
    folder = checkpoint("llama")
    network, scorer = network_of(folder, device), scorer_of(folder, device)
    monkeypatch.setitem(scorer_module.head._CHUNK_LOGITS, device, 1)  # which gives chunks of 32 rows

    def peak_rows(tokens):
        def entropy_loss(index, *scores):
            assert not rows.alive
            return loss(index, *scores)

        batch = scorer.prepare([[TurnTokens((1,), random_tokens(tokens), reshaping=reshaping)]])
        with LogitRows(network) as rows:
            scorer.backward(batch, random_adapter(network).trainable(), entropy_loss)
        return rows.peak

    assert 32 < peak_rows(3 * 32) == peak_rows(12 * 32) < 12 * 32


@pytest.mark.parametrize(("name", "trees"), [("qwen3.5", 10), ("llama", 1)])
def test_many_short_replies_do_not_pile_up_recurrent_states_in_one_tree(checkpoint, name, trees):
    episodes = [[TurnTokens((1, 2, 3), (token, 5))] for token in range(640)]
    parts = scorer_of(checkpoint(name), "cpu").prepare(episodes).microbatches
    assert len(parts) == trees
    assert sorted(episode for part in parts for episode in part.trajectories) == list(range(640))
