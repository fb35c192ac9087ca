"""The token view says what the sampler and the trainer really did."""

import pytest

from art_hipfire.runs.folder import Run
from art_hipfire.runs.trajectories import StoredTrajectory, read_groups
from art_hipfire.viewer import vocabulary
from hipfire_adapters.common.records import Message
from tests.support.tokenizer import make_tokenizer
from tests.viewer.support import ERRAND, STORED, WEATHER, reader, store, turn

STORED_ROLLOUT = {"run": ERRAND, "step": 2, "split": "train", "group": 0, "rollout": 1}


@pytest.fixture(scope="module")
def views(trained):
    """For each group and rollout of the real run, its stored turns beside the viewer's."""
    get, groups = reader(trained), read_groups(Run.find(trained)[0].trajectories_file("train", 1))

    def view(group, rollout, member):
        shown = get("tokens", run=WEATHER, step=1, split="train", group=group, rollout=rollout)
        assert shown["problem"] is None
        return list(zip(member.observations, shown["turns"], strict=True))

    return [[view(at, *pair) for pair in enumerate(group.members)] for at, group in enumerate(groups)]


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """A tokenizer on which tags are ordinary text, and its folder."""
    tokenizer, folder = make_tokenizer("smollm2"), tmp_path_factory.mktemp("tokenizer")
    tokenizer.save_pretrained(folder)
    return tokenizer, str(folder)


def test_trained_and_forced_tokens_are_those_that_the_trainer_counted(trained, views):
    shown = [one for group in views for rollout in group for _, one in rollout if one["trained"]]
    forced = [flag for one in shown for flag in one["forced"]]
    row = Run.find(trained)[0].history()[0]
    assert (forced.count(False), forced.count(True)) == (row["trained/tokens"], row["trained/forced_tokens"])
    # Free choices of logprob 0 under a grammar, which the logprobs alone would pass off as forced.
    stored, required = views[2][0][0]
    assert 0 < sum(required["forced"]) < stored.logprobs.count(0) and not required["forced_is_guess"]


def test_the_pieces_add_up_to_every_prompt_and_sample(views, taught):
    from art_hipfire.models.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(taught)
    for rollout in (rollout for group in views for rollout in group):
        ids, texts = [], []
        for stored, shown in rollout:
            ids = ids[: shown["kept"]] + shown["context"]["ids"] + shown["sample"]["ids"]
            texts = texts[: shown["kept"]] + shown["context"]["texts"] + shown["sample"]["texts"]
            assert (tuple(ids), "".join(texts)) == (stored.prompt_ids + stored.ids, tokenizer.decode(ids))
            assert (shown["dropped"] > 0) == (stored.history == "rebuilt")


def hidden_text(shown):
    return ["".join(shown["sample"]["texts"][start:end]) for start, end in shown["hidden"]]


def test_the_call_that_serial_projection_hid_is_marked(views):
    (_, parallel), (_, serial) = views[0][0][0], views[1][0][0]
    function = "<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"
    call = f"<tool_call>\n{function}\n</tool_call>"
    assert (hidden_text(parallel), hidden_text(serial)) == ([], [call])


def test_only_real_calls_are_marked_as_hidden(tmp_path, words):
    def call(name, text=""):
        return f'<tool_call>{{"name": "{name}", "arguments": {{"text": "{text}"}}}}</tool_call>'

    hidden = [call("say", "é </tool_call> <tool_call>"), call("say", "last")]
    text = "\n".join([call("say"), hidden[0], "<tool_call>broken</tool_call>", hidden[1], call("unknown")])
    tools = [{"type": "function", "function": {"name": "say"}}]
    member = StoredTrajectory(tools=tools, observations=(turn(words[0].encode(text), hidden_calls=2),))
    (shown,) = reader(tmp_path)("tokens", **store(tmp_path, member, base_model=words[1]))["turns"]
    assert [found.strip() for found in hidden_text(shown)] == hidden


def test_a_character_of_several_tokens_stays_whole(tmp_path, words):
    ids = words[0].encode("漢")
    member = StoredTrajectory(observations=(turn([*ids, 10**6, ids[0]]),))
    (shown,) = reader(tmp_path)("tokens", **store(tmp_path, member, base_model=words[1]))["turns"]
    assert shown["sample"]["texts"] == ["", "", "漢", "", "\ufffd"]


def test_a_turn_that_training_passed_over_is_not_called_trained(tmp_path):
    member = StoredTrajectory(advantage=1.0, observations=(turn(), turn(model="judge")))
    own, other = reader(tmp_path)("tokens", **store(tmp_path, member))["turns"]
    assert (own["trained"], other["trained"], other["left_out"]) == (True, False, "turns of another model")


def test_a_rollout_that_was_logged_before_training_is_not_called_untrained(tmp_path):
    get = reader(tmp_path)
    turns = (turn(), turn(finish_reason="aborted"))
    place = store(
        tmp_path,
        StoredTrajectory(observations=turns),
        StoredTrajectory(skipped="groups_tied", observations=turns),
    )
    shown = [[one["trained"] for one in get("tokens", **place | {"rollout": at})["turns"]] for at in (0, 1)]
    assert shown == [[None, False], [False, False]]


def test_a_forks_inherited_turns_are_its_own(tmp_path):
    member = StoredTrajectory(advantage=1.0, observations=(turn(model="parent@0"),))
    (shown,) = reader(tmp_path)("tokens", **store(tmp_path, member, former_names={"parent": 1}))["turns"]
    assert shown["trained"]


def test_without_its_tokenizer_a_run_shows_ids_until_model_names_one(tmp_path):
    make_tokenizer().save_pretrained(tmp_path)
    bare, named = (reader(STORED, model=one)("tokens", **STORED_ROLLOUT) for one in (None, str(tmp_path)))
    assert bare["problem"] == "the tokenizer of example/tiny is not on this machine"
    assert (bare["turns"][0]["sample"]["texts"], bare["turns"][0]["forced_is_guess"]) == (None, True)
    assert named["problem"] is None and "<function=paint>" in "".join(named["turns"][0]["sample"]["texts"])
    assert bare["turns"][0]["forced"] == named["turns"][0]["forced"]


def test_another_models_tokenizer_is_not_believed(tmp_path, words):
    member = StoredTrajectory(observations=(turn([5, 6], message=Message("assistant", "Hello")),))
    shown = reader(tmp_path)("tokens", **store(tmp_path, member, base_model=words[1]))
    assert "is not the one" in shown["problem"] and shown["turns"][0]["sample"]["texts"] is None


def test_the_tokenizer_comes_from_a_model_file_or_the_hubs_cache(quantized, words, tmp_path, monkeypatch):
    words[0].save_pretrained(tmp_path / "models--example--cached" / "snapshots" / "abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for source in ((str(quantized()[1]), None), ("example/cached", "abc")):
        assert vocabulary.load(*source).codec.decode(words[0].encode("It is sunny.")) == "It is sunny."
