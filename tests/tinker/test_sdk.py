"""The unmodified SDK against our server."""

import asyncio
import json
import math
from dataclasses import replace
from functools import partial

import httpx2
import pytest
import tinker
import torch
from peft import PeftModel
from safetensors.torch import load_file
from tinker import types

from art_hipfire.tinker_server import session
from tests.support.checkpoints import random_model
from tests.support.networks import without_unused
from tests.support.remotes import CONTEXT, KEY

LINES = [[5, 9, 200, 31, 77, 412, 8], [5, 9, 200, 64, 300, 12]]
ADAM = types.AdamParams(learning_rate=0.004)
GREEDY = types.SamplingParams(max_tokens=3, temperature=0)


def datum(tokens, **inputs):
    inputs = {"target_tokens": tokens[1:]} | (inputs or {"weights": [1.0] * (len(tokens) - 1)})
    return types.Datum(types.ModelInput.from_ints(tokens[:-1]), inputs)


DATA = [datum(line) for line in LINES]


def new(service, rig, **options):
    return service.create_lora_training_client(rig.model, **{"rank": 4, "seed": 0} | options).result()


def step(client, data=DATA, loss="cross_entropy", adam=ADAM):
    learning, stepping = client.forward_backward(data, loss), client.optim_step(adam)
    stepping.result()
    return learning.result().metrics["loss:sum"]


def loss_of(client):
    return client.forward(DATA, "cross_entropy").result().metrics["loss:sum"]


def folder_of(rig, client, name):
    client.save_state(name).result()
    return rig.folder / "default" / client.model_id.replace(":train:", "-") / "weights" / name


def test_it_trains_saves_resumes_on_a_restarted_server_and_samples(rig, service):
    client = new(service, rig)
    losses = [step(client) for _ in range(20)]
    path = client.save_state("twenty").result().path
    weights = client.save_weights_for_sampler("twenty").result().path
    onward = [step(client) for _ in range(3)]
    assert onward[0] < losses[0] / 4
    with tinker.ServiceClient(base_url=rig.serve(), api_key=KEY) as later:
        resumed = later.create_training_client_from_state_with_optimizer(path).result()
        again = [step(resumed) for _ in range(3)]
        fresh = later.create_training_client_from_state(path).result()
        without_moments = [step(fresh) for _ in range(2)]
        sampler = later.create_sampling_client(weights).result()
        said = sampler.sample(types.ModelInput.from_ints(LINES[0][:4]), 1, GREEDY).result().sequences[0]
    print(f"loss {losses[0]:.3f} -> {onward}; resumed {again}; sampled {said.tokens}")
    assert again == onward
    assert without_moments[0] == onward[0] and without_moments[1] != onward[1]
    assert (said.tokens, said.stop_reason) == (LINES[0][4:], "length")


def test_a_damaged_checkpoint_is_refused(rig, service):
    client = new(service, rig)
    step(client)
    file = folder_of(rig, client, "a") / "optimizer.safetensors"
    file.write_bytes(file.read_bytes()[:-4096] + bytes(4096))
    path = f"tinker://{client.model_id}/weights/a"
    assert step(service.create_training_client_from_state(path).result()) > 0
    with pytest.raises(Exception, match=r"optimizer\.safetensors is damaged"):
        service.create_training_client_from_state_with_optimizer(path).result()


def test_an_id_without_a_token_has_no_prompt_logprob(rig, service):
    sampler = service.create_sampling_client(base_model=rig.model).result()
    with pytest.raises(Exception, match="has no token in the tokenizer"):
        sampler.compute_logprobs(types.ModelInput.from_ints([5, min(rig.runtime.masks.banned)])).result()


def test_models_share_the_weights_and_nothing_else(rig, service):
    alone, first, second = new(service, rig), new(service, rig), new(service, rig, rank=8, train_attn=False)
    want = [step(alone) for _ in range(2)]
    got = []
    for _ in range(2):
        other = second.forward_backward(DATA[:1], "cross_entropy")
        got.append(step(first))
        other.result(), second.optim_step(ADAM).result()
    assert got == want
    assert not any(
        "_attn." in key for key in load_file(folder_of(rig, second, "a") / "adapter_model.safetensors")
    )


def test_sampling_forward_and_prompt_logprobs_agree_to_the_bit(rig, service):
    client = new(service, rig)
    step(client)
    sampler, prompt = client.save_weights_and_get_sampling_client().result(), LINES[0]
    asked = (types.ModelInput.from_ints(prompt), 3, types.SamplingParams(max_tokens=5, seed=1, stop=[]))
    reply = sampler.sample(*asked, include_prompt_logprobs=True).result()
    assert len({tuple(one.tokens) for one in reply.sequences}) == 3
    outputs = client.forward(
        [datum(prompt + one.tokens) for one in reply.sequences], "cross_entropy"
    ).result()
    for one, output in zip(reply.sequences, outputs.loss_fn_outputs, strict=True):
        assert [None, *output["logprobs"].data] == reply.prompt_logprobs + one.logprobs
    assert sampler.compute_logprobs(asked[0], 2).result() == [None] * 5 + reply.prompt_logprobs[5:]
    step(client)  # a snapshot does not follow its model
    assert [one.logprobs for one in sampler.sample(*asked).result().sequences] == [
        one.logprobs for one in reply.sequences
    ]


@pytest.mark.parametrize("in_one_chunk", [False, True])
def test_a_stop_string_ends_a_sample_at_its_token(rig, service, in_one_chunk, monkeypatch):
    if in_one_chunk:  # as when drafts are accepted
        stream = rig.engine.sample
        monkeypatch.setattr(rig.engine, "sample", lambda x, lora: stream(replace(x, stream=False), lora))
    sampler = service.create_sampling_client(base_model=rig.model).result()

    def sample(**params):
        params = types.SamplingParams(max_tokens=12, seed=2, **params)
        return sampler.sample(types.ModelInput.from_ints([5]), 1, params).result().sequences[0]

    free, decode = sample().tokens, sampler.get_tokenizer().decode
    stop = next(text for id in free[3:] if (text := decode([id])).isalpha())
    cut = sample(stop=stop)
    assert (cut.stop_reason, cut.tokens) == ("stop", free[: len(cut.tokens)])
    assert stop in decode(cut.tokens) and stop not in decode(cut.tokens[:-1])
    assert len(cut.logprobs) == len(cut.tokens) < len(free)


def _clip(ratio, gain, low, high):
    return -torch.where(gain > 0, ratio.clamp(max=high), ratio.clamp(min=low)) * gain


CLIPS = {"clip_low_threshold": 0.9, "clip_high_threshold": 1.1}
FORMULAS = {
    "importance_sampling": (None, lambda new, old, gain: -(new - old).exp() * gain),
    "ppo": (None, lambda new, old, gain: _clip((new - old).exp(), gain, 0.8, 1.2)),
    "cispo": (None, lambda new, old, gain: -(new - old).exp().clamp(0, 4).detach() * gain * new),
    "dro": ({"beta": 0.3}, lambda new, old, gain: 0.15 * (new - old) ** 2 - new * gain),
    "gspo": (CLIPS, lambda new, old, gain: _clip((new - old)[1:].mean().exp(), gain, 0.9, 1.1)),
}


@pytest.fixture(scope="module")
def warm(rig, service):
    """A checkpoint with both factors of its adapter away from 0, and PEFT's model of it."""
    client = new(service, rig)
    step(client)
    folder = folder_of(rig, client, "warm")
    reference = PeftModel.from_pretrained(random_model("qwen3.5"), folder, is_trainable=True)
    return f"tinker://{client.model_id}/weights/warm", reference


@pytest.mark.parametrize("name", [*FORMULAS, "custom", "cross_entropy"])
def test_each_loss_and_its_gradient_match_peft(rig, service, warm, name):
    """Targets are not the next inputs here, as when a script pads them over the prompt."""
    (path, reference), inputs = warm, LINES[0]
    client = service.create_training_client_from_state(path).result()
    table = without_unused(reference(torch.tensor([inputs])).logits[0], rig.model).log_softmax(-1)
    targets, gain = torch.tensor([0, 0, 0, 77, 3, 8, 9]), torch.tensor([0, 0.5, 1, -1, 2, -2, 1])
    new_logprobs = table[range(7), targets]
    old = new_logprobs.detach() + torch.tensor([0.1, -2, -0.5, 0.6, 0.1, -0.4, 0])

    def data(**more):
        return [types.Datum(types.ModelInput.from_ints(inputs), {"target_tokens": targets} | more)]

    if name == "custom":
        want = new_logprobs.square().sum()
        result = client.forward_backward_custom(data(), lambda _, values: (values[0].square().sum(), {}))
    elif name == "cross_entropy":  # two targets at a position, sent sparse, and weights of either sign
        targets, weights = torch.stack([targets, targets * 0], 1), torch.stack([gain, gain * 0], 1)
        targets[4, 1], weights[4, 1] = 11, 0.25
        want = -(table.gather(1, targets) * weights).sum()
        result = client.forward_backward(data(weights=weights), name)
    else:
        config, formula = FORMULAS[name]
        mask = {"sequence_ratio_mask": [0.0] + [1.0] * 6} if name == "gspo" else {}
        want = formula(new_logprobs, old, gain).sum()
        result = client.forward_backward(data(logprobs=old, advantages=gain, **mask), name, config)
    assert result.result().metrics["loss:sum"] == pytest.approx(want.item(), rel=1e-4, abs=1e-4)
    client.optim_step(types.AdamParams(learning_rate=0, beta1=0)).result()  # the first moment is the gradient
    got = load_file(folder_of(rig, client, "moments") / "optimizer.safetensors")
    trained = {key: x for key, x in reference.named_parameters() if x.requires_grad}
    for key, gradient in zip(trained, torch.autograd.grad(want, list(trained.values())), strict=True):
        own = got["mean." + key.removeprefix("base_model.model.").replace(".default", "")]
        assert (own - gradient).norm() <= 1e-3 * gradient.norm() + 1e-6 and gradient.norm() > 0, key


def test_a_refusal_names_its_cause_and_changes_nothing(rig, service):
    client, control = new(service, rig), new(service, rig)
    policy = {"logprobs": [0.0, 0.0], "advantages": [1.0, 1.0]}
    image = types.ModelInput(chunks=[types.ImageChunk(data=b"x", format="png", expected_tokens=1)])
    client.forward_backward(DATA[:1], "cross_entropy")
    for message, data, *loss in [
        ("use importance_sampling or cispo", datum([1, 2, 3], **policy), "stable_reinforce"),
        ("needs a number for beta", datum([1, 2, 3], **policy), "dro"),
        ("takes no gamma", datum([1, 2, 3], **policy), "ppo", {"gamma": 1.0}),
        ("Datum 0: .* advantages, logprobs, target_tokens", datum([1, 2, 3]), "ppo"),
        ("not finite", datum([1, 2, 3], **policy | {"logprobs": [-1e4, 0.0]}), "importance_sampling"),
        ("target_tokens must hold token ids", datum([1, 2, 10**6]), "cross_entropy"),
        ("model_input must hold token ids", datum([-1, 2, 3]), "cross_entropy"),
        ("weights must be finite", datum([1, 2, 3], weights=[1.0, math.nan]), "cross_entropy"),
        ("weights must be finite, in the shape", datum([1, 2, 3], weights=[1.0]), "cross_entropy"),
        (f"from 1 to {CONTEXT}", datum([1] * (CONTEXT + 2)), "cross_entropy"),
        ("only text", types.Datum(image, {"target_tokens": [1], "weights": [1.0]}), "cross_entropy"),
    ]:
        with pytest.raises(tinker.RequestFailedError, match=message):
            client.forward_backward([data], *loss).result()
    sampler, prompt = service.create_sampling_client(base_model=rig.model).result(), DATA[0].model_input
    for message, future in [
        ("'dimuon' is not supported", client.optim_step(types.DimuonParams(learning_rate=0.1))),
        ("betas below 1", client.optim_step(types.AdamParams(beta2=1))),
        ("save_weights_external is not supported", client.save_weights_external("a")),
        ("'inflight' are not supported", client.save_weights_and_get_sampling_client(kind="inflight")),
        ("cannot be a checkpoint", client.save_state("../outside")),
        ("topk_prompt_logprobs is not", sampler.sample(prompt, 1, GREEDY, True, topk_prompt_logprobs=2)),
        ("temperature must be", sampler.sample(prompt, 1, types.SamplingParams(temperature=-1))),
        ("is not served here", service.create_lora_training_client("other/model")),
        ("rank must be from 1", service.create_lora_training_client(rig.model, 0)),
    ]:
        with pytest.raises(tinker.RequestFailedError, match=message):
            future.result()
    with pytest.raises(tinker.NotFoundError, match="GET /api/v1/sessions is not supported"):
        tinker.RestClient(base_url=rig.url, api_key=KEY).list_sessions().result()
    assert client.optim_step(ADAM).result().metrics["updated"] == 1
    assert client.optim_step(ADAM).result().metrics == {"updated": 0}
    step(control, DATA[:1])
    assert loss_of(client) == loss_of(control)


@pytest.mark.parametrize("parts", [{}, {"train_unembed": False}, {"train_mlp": False, "train_attn": False}])
def test_the_parts_that_are_asked_for_are_trained_and_resumed(rig, service, parts):
    client = new(service, rig, **parts)
    step(client)
    tensors = load_file(folder_of(rig, client, "a") / "adapter_model.safetensors")
    moved = [key for key, tensor in tensors.items() if "lora_B" in key and tensor.any()]
    path = f"tinker://{client.model_id}/weights/a"
    about = tinker.RestClient(base_url=rig.url, api_key=KEY).get_weights_info_by_tinker_path(path).result()
    for part, name in (("train_unembed", "lm_head"), ("train_mlp", ".mlp."), ("train_attn", "_attn.")):
        assert getattr(about, part) == any(name in key for key in moved) == parts.get(part, True)
    resumed = service.create_training_client_from_state_with_optimizer(path).result()
    assert [step(resumed) for _ in range(2)] == [step(client) for _ in range(2)]


def test_checkpoints_are_listed_kept_overwritten_deleted_and_expire(rig, service):
    client = new(service, rig, user_metadata={"renderer": "plain"})
    rest = tinker.RestClient(base_url=rig.url, api_key=KEY)
    path, brief = (client.save_state(*args).result().path for args in (["a"], ["brief", 3600]))
    step(client)
    with pytest.raises(tinker.RequestFailedError, match="already exists"):
        client.save_state("a").result()
    client.save_state("a", overwrite=True).result()
    assert loss_of(service.create_training_client_from_state(path).result()) == loss_of(client)
    assert rest.get_training_run_by_tinker_path(path).result().user_metadata == {"renderer": "plain"}
    assert [x.tinker_path for x in rest.list_checkpoints(client.model_id).result().checkpoints] == [
        brief,
        path,
    ]
    rest.delete_checkpoint_from_tinker_path(path).result()
    (record,) = rig.folder.glob("*/*/weights/brief/checkpoint.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"expires_at": "2020-01-01T00:00:00Z"}))
    for gone in (path, brief):
        with pytest.raises(tinker.RequestFailedError, match="no checkpoint"):
            service.create_training_client_from_state(gone).result()
    assert [file.name for file in folder_of(rig, client, "b").parent.iterdir()] == ["b"]


@pytest.fixture
def forgetful(rig, monkeypatch):
    """A session that keeps one snapshot."""
    monkeypatch.setattr(session, "_KEPT_SNAPSHOTS", 1)
    with tinker.ServiceClient(base_url=rig.url, api_key=KEY) as service:
        yield service


def test_unnamed_snapshots_are_bounded_and_named_ones_come_back(rig, forgetful):
    client, prompt = new(forgetful, rig), DATA[0].model_input
    named = forgetful.create_sampling_client(client.save_weights_for_sampler("a").result().path).result()
    before = named.compute_logprobs(prompt).result()
    first, _, _ = (client.save_weights_and_get_sampling_client().result() for _ in range(3))
    with pytest.raises(tinker.RequestFailedError, match="save_weights_for_sampler"):
        first.compute_logprobs(prompt).result()
    assert named.compute_logprobs(prompt).result() == before


def test_each_model_keeps_its_latest_unnamed_snapshot(rig, forgetful):
    samplers = [new(forgetful, rig).save_weights_and_get_sampling_client().result() for _ in range(2)]
    first, second = (sampler.compute_logprobs(DATA[0].model_input).result() for sampler in samplers)
    assert first == second


def test_a_key_is_a_tenant(rig):
    url = rig.serve(api_keys=["tml-a", "tml-b"])
    with pytest.raises(tinker.AuthenticationError):
        tinker.RestClient(base_url=url, api_key="tml-c")
    with tinker.ServiceClient(base_url=url, api_key="tml-a") as own:
        client = new(own, rig)
        path = client.save_state("a").result().path
        other = tinker.RestClient(base_url=url, api_key="tml-b")
        for future in (other.get_weights_info_by_tinker_path(path), other.get_training_run(client.model_id)):
            with pytest.raises(tinker.NotFoundError):
                future.result()
        sampler = client.save_weights_and_get_sampling_client().result()._sampling_session_id
        prompt = {"chunks": [{"type": "encoded_text", "tokens": [1]}]}
        for route, body in [
            ("optim_step", {"model_id": client.model_id, "seq_id": 3, "adam_params": {}}),
            ("retrieve_future", {"request_id": f"{client.model_id}:1"}),
            (
                "asample",
                {"sampling_session_id": sampler, "seq_id": 0, "prompt": prompt, "sampling_params": {}},
            ),
        ]:
            post = partial(httpx2.post, f"{url}/api/v1/{route}", json=body, trust_env=False)
            assert [post(headers={"x-api-key": key}).status_code for key in ("tml-b", "tml-a")] == [404, 200]
        with tinker.ServiceClient(base_url=url, api_key="tml-b") as stranger:
            with pytest.raises(tinker.RequestFailedError, match="no checkpoint"):
                stranger.create_training_client_from_state(path).result()
            with pytest.raises(tinker.NotFoundError):
                stranger.create_sampling_client(path).result()


def test_the_sdks_own_retries_and_reordered_chunks_count_once(rig, service):
    """The server accepts each training request, but its first answer is lost. Chunks come last first."""
    arrived = []

    def lossy(app):
        async def wrapped(scope, receive, send):
            if scope["path"].endswith("client/config"):
                return await _answer(send, 200, {"fwdbwd_max_chunk_len": 1})
            if not scope["path"].endswith(("forward_backward", "optim_step")):
                return await app(scope, receive, send)
            first = await receive()
            unread, fresh = [first], first["body"] not in arrived
            arrived.append(first["body"])

            async def replay():
                return unread.pop() if unread else await receive()

            await app(scope, replay, (lambda _: asyncio.sleep(0)) if fresh else send)
            if fresh:
                await _answer(send, 503, {})

        return wrapped

    control = new(service, rig)
    for one in DATA:
        control.forward_backward([one], "cross_entropy")
    control.optim_step(ADAM).result()
    with tinker.ServiceClient(base_url=rig.serve(wrap=lossy), api_key=KEY) as unlucky:
        client = new(unlucky, rig)
        step(client)
        numbers = [
            tinker.proto.tinker_public_pb2.ForwardBackwardRequest.FromString(x).seq_id for x in arrived[:4]
        ]
        assert (numbers, len(arrived)) == ([2, 2, 1, 1], 6)
        saved = [folder_of(rig, one, "a") / "optimizer.safetensors" for one in (client, control)]
    assert saved[0].read_bytes() == saved[1].read_bytes()


async def _answer(send, status, body):
    headers = [(b"content-type", b"application/json"), (b"retry-after-ms", b"1")]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps(body).encode()})
