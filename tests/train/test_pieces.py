"""Batches that are cut into pieces, against one tree and against transformers with PEFT."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch

from art_hipfire.train import activations, head, pieces
from art_hipfire.train.pieces import PieceLimits, cut_into_pieces
from art_hipfire.train.samples import TurnTokens
from hipfire_kernels import ops
from tests.support.networks import (
    network_of,
    random_adapter,
    random_tokens,
    reference_of,
    scorer_of,
    tokenizer_of,
)
from tests.train.test_logprob_model import (
    assert_equal,
    assert_gradients_agree,
    distance,
    flat_backward,
    forest,
    loss,
    tree_backward,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding)")


@pytest.fixture
def short_runs(monkeypatch):
    """Lets pieces share runs of any length."""
    monkeypatch.setattr(pieces, "_MIN_SHARED", 1)
    monkeypatch.setattr(pieces, "_STATE_TOKENS", 1)


def episodes_of(folder):
    """Adds a trajectory under two prompts, and one that ends where others fork."""
    episodes = forest(tokenizer_of(folder).eos_token_id)
    return [*episodes, [episodes[9][0], episodes[4][0]], [TurnTokens(episodes[0][0].prompt, (2,))]]


def depth(parts):
    return max((1 + depth(part.children) for part in parts), default=0)


def every(parts):
    return [each for part in parts for each in (part, *every(part.children))]


@pytest.mark.parametrize(
    ("name", "dtype", "targets"),
    [
        ("qwen3.5", "float32", None),
        ("llama", "float32", ("all-linear", "lm_head")),
        pytest.param("qwen3.5", "float32 kv=q8", None, marks=pytest.mark.slow),
        pytest.param("qwen3.5", "float32", ("v_proj", "in_proj_a"), marks=pytest.mark.slow),
        pytest.param("qwen3.5-moe", "float32", None, marks=pytest.mark.slow),
        pytest.param("llama", "float32", ("lm_head",), marks=pytest.mark.slow),
    ],
)
def test_pieces_agree_with_one_tree(checkpoint, short_runs, name, dtype, targets, device):
    folder = checkpoint(name)
    episodes = episodes_of(folder)
    adapter = random_adapter(network_of(folder, device, dtype), target_modules=targets)
    whole = scorer_of(folder, device, dtype)
    cut = scorer_of(folder, device, dtype, tree_tokens=12)
    batch = cut.prepare(episodes)
    assert depth(batch.microbatches) >= 3
    assert batch.packed_tokens == whole.prepare(episodes).packed_tokens
    expected, exact = tree_backward(whole, episodes, adapter)
    values, gradients = tree_backward(cut, episodes, adapter)
    assert_equal(values, expected)
    assert_equal(cut.logprobs(batch, adapter), [own[0] for own in expected])
    assert_gradients_agree(gradients, exact)


@pytest.mark.slow
def test_pieces_agree_with_flat_autograd(checkpoint, short_runs, device, tmp_path):
    folder = checkpoint("qwen3.5")
    episodes = episodes_of(folder)
    adapter = random_adapter(network_of(folder, device))
    adapter.save(tmp_path, folder)
    _, exact = flat_backward(reference_of(folder, adapter_folder=tmp_path), episodes)
    _, gradients = tree_backward(scorer_of(folder, device, tree_tokens=40), episodes, adapter)
    assert_gradients_agree(gradients, exact)

    _, theirs = flat_backward(reference_of(folder, "bfloat16", tmp_path), episodes)
    _, ours = tree_backward(scorer_of(folder, device, "bfloat16", tree_tokens=40), episodes, adapter)
    assert distance(ours, exact) <= 1.5 * distance(theirs, exact)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("qwen3.5", "bfloat16"), pytest.param("qwen3.5-moe", "float32 kv=q8", marks=pytest.mark.slow)],
)
def test_what_is_kept_changes_no_bit(checkpoint, short_runs, name, dtype, device, monkeypatch):
    folder = checkpoint(name)
    network = network_of(folder, device, dtype)
    scorer = scorer_of(folder, device, dtype, tree_tokens=40)
    adapter = random_adapter(network)
    prompt = random_tokens(37)
    episodes = [[TurnTokens(prompt, random_tokens(30, seed))] for seed in (1, 2)]
    assert depth(scorer.prepare(episodes).microbatches) == 2
    results = []
    alive = []
    glu = ops.glu

    def noted_glu(*arguments):
        out = glu(*arguments)
        results.append(weakref.ref(out.untyped_storage()))
        return out

    def counting_loss(*arguments):
        alive.append(sum(result() is not None for result in results))
        return loss(*arguments)

    def gradients(layer_bytes):
        layer_bytes += activations._adapter_bytes(network, adapter.pack(network))
        monkeypatch.setattr(
            activations, "_budget", lambda _, tree: len(tree.positions) * layers * layer_bytes
        )
        learner = adapter.trainable()
        scorer.backward(scorer.prepare(episodes), learner, counting_loss)
        return [tensor.grad for tensor in learner.tensors.values()]

    monkeypatch.setattr(ops, "glu", noted_glu)
    layers = len(network.layers)
    kept = gradients(network.activation_bytes())
    assert alive[-1] == layers
    for layer_bytes in (network.product_bytes(), network.product_bytes() // 2):
        assert_equal(gradients(layer_bytes), kept)
        assert alive[-1] == 0


@pytest.mark.parametrize("entropy_weight", [0, 1])
def test_the_heads_slopes_give_the_gradient_without_more_logits(
    checkpoint, short_runs, entropy_weight, device, monkeypatch
):
    folder = checkpoint("llama")
    scorer = scorer_of(folder, device, tree_tokens=100)
    adapter = random_adapter(network_of(folder, device))
    batch = scorer.prepare(episodes_of(folder))
    rows = []
    logits = ops.logits
    monkeypatch.setattr(ops, "logits", lambda x, *others: rows.append(len(x)) or logits(x, *others))

    def own_loss(index, logprobs, entropy, untruncated):
        return loss(index, logprobs + untruncated / 2, entropy_weight * entropy)

    def run(anticipates):
        monkeypatch.setitem(head._ANTICIPATES, device, anticipates)
        rows.clear()
        return scorer.gradients(batch, adapter, own_loss)[0], sum(rows)

    exact, all_rows = run(False)
    gradients, fewer_rows = run(True)
    assert_gradients_agree(gradients, exact)
    assert fewer_rows == all_rows if entropy_weight else fewer_rows < 0.6 * all_rows


def test_random_batches_have_each_token_in_one_piece_below_its_prefix(short_runs):
    for seed in range(60):
        rng = random.Random(seed)
        owners = sorted(rng.choices(range(12), k=rng.randint(1, 25)))
        sequences = [np.array(rng.choices(range(2), (6, 1), k=rng.randint(1, 14)), np.int32) for _ in owners]
        tokens = rng.choice((1, 8, 30))
        roots = cut_into_pieces(sequences, owners, PieceLimits(tokens, rng.randint(1, tokens), 4))
        finished = []

        def visit(piece, above, sequences=sequences, owners=owners, finished=finished):
            known = above + piece.runs
            assert piece.runs and all(run.parent in (None, *known) for run in piece.runs)
            for index in (index for index, owner in enumerate(owners) if owner in piece.trajectories):
                own = [at for run in known if index in run.sequences for at in range(run.start, run.end)]
                assert sorted(own) == list(range(len(sequences[index])))
            finished += piece.trajectories
            for child in piece.children:
                visit(child, known)

        for root in roots:
            visit(root, [])
        assert sorted(finished) == sorted(set(owners))


def cut(groups, shared, prompt, own, limits):
    """The pieces for groups of 8, and the number of distinct tokens."""
    rng = np.random.default_rng(0)
    start = rng.integers(1 << 30, size=shared)
    prompts = [np.append(start, rng.integers(1 << 30, size=prompt)) for _ in range(groups)]
    tails = [rng.integers(1 << 30, size=rng.integers(own // 2, own * 3 // 2)) for _ in range(8 * groups)]
    sequences = [np.append(prompts[index // 8], tail).astype(np.int32) for index, tail in enumerate(tails)]
    distinct = shared + groups * prompt + sum(map(len, tails))
    return cut_into_pieces(sequences, range(len(sequences)), limits), distinct


def test_long_rollouts_get_pieces_that_fit_and_share_both_levels_of_prompt():
    roots, distinct = cut(16, 4096, 512, 1900, PieceLimits(32768, 6500, 512))
    sizes = [sum(run.end - run.start for run in piece.runs) for piece in every(roots)]
    assert len(roots) == 1 and sum(sizes) == distinct
    assert sum(max(size - 6500, 0) for size in sizes) < 0.03 * distinct
    assert len(sizes) < 1.25 * distinct / 6500


@pytest.mark.parametrize("limits", [PieceLimits(32768, 6500, 512), PieceLimits(4096, 4096, 64)])
def test_short_replies_stay_with_their_prompt(limits):
    roots, _ = cut(6, 0, 4608, 80, limits)
    assert [(len(piece.trajectories), piece.children) for piece in roots] == [(8, [])] * 6


@pytest.mark.parametrize("share", [0, 1, 100], ids=["recomputed", "cheap results dropped", "all kept"])
def test_no_tensor_waits_for_the_garbage_collector(checkpoint, short_runs, monkeypatch, share, device):
    """The collector seldom runs during an update, so activations in a cycle would fill the device."""
    folder = checkpoint("qwen3.5")
    network = network_of(folder, device, "float32")
    kept = share * len(network.layers) * network.product_bytes()
    monkeypatch.setattr(activations, "_budget", lambda _, tree: kept * len(tree.positions))
    scorer = scorer_of(folder, device, "float32", tree_tokens=24)
    arguments = scorer, episodes_of(folder)[:4], random_adapter(network)
    tree_backward(*arguments)  # The first call imports parts of torch.
    gc.collect(1)
    gc.disable()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        tree_backward(*arguments)
        gc.collect(1)
        assert not [x.shape for x in gc.garbage if isinstance(x, torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()


def test_shared_kv_gives_the_same_bits_whichever_layers_are_recomputed(
    checkpoint, short_runs, monkeypatch, device
):
    folder = checkpoint("gemma4")
    network = network_of(folder, device, "float32")
    scorer = scorer_of(folder, device, "float32", tree_tokens=40)
    episodes = [[TurnTokens(random_tokens(37), random_tokens(9, seed))] for seed in (1, 2)]
    assert depth(scorer.prepare(episodes).microbatches) == 2
    adapter = random_adapter(network)

    def gradients(layers):
        """The products of the last `layers` layers are kept."""
        kept = layers * network.product_bytes()
        monkeypatch.setattr(activations, "_budget", lambda _, tree: kept * len(tree.positions))
        return tree_backward(scorer, episodes, adapter)

    whole = gradients(100)
    for layers in (0, 2):
        assert_equal(gradients(layers), whole)


def test_a_failed_update_frees_its_shared_kv(checkpoint, monkeypatch):
    folder = checkpoint("gemma4")
    scorer = scorer_of(folder, "cpu", "float32")
    attend, keys = ops.tree_attention, []
    monkeypatch.setattr(
        ops, "tree_attention", lambda q, k, *rest: keys.append(weakref.ref(k)) or attend(q, k, *rest)
    )
    monkeypatch.setattr(activations, "_budget", lambda *_: 0)
    batch = scorer.prepare([[TurnTokens(random_tokens(9), random_tokens(3, 1))]])
    with pytest.raises(ZeroDivisionError):
        scorer.backward(
            batch, random_adapter(network_of(folder, "cpu", "float32")).trainable(), lambda *_: 1 / 0
        )
    gc.collect()
    assert {key() is None for key in keys} == {True}
