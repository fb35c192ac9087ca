"""Search finds what the pages show, wherever and however it is stored."""

import json
import random
import unicodedata

import pyarrow.parquet as pq
import pytest

from art_hipfire.runs.trajectories import StoredGroup, StoredTrajectory
from art_hipfire.viewer import search
from hipfire_adapters.common.records import Message, ToolCall
from tests.viewer.support import ERRAND, RUN, STORED, WEATHER, reader, store, turn, writer


def found(get, run=RUN, **query):
    """Every match, from all slices, with the counts of each step."""
    matches, counts, below = [], [], {}
    while True:
        part = get("search", run=run, limit=1000, **query, **below)
        matches += part["matches"]
        counts += part["counts"]
        if part["below"] is None:
            return matches, counts
        below = {"below": part["below"]}


def rollouts(get, **query):
    return [match["rollout"] for match in found(get, **query)[0]]


def said(content, role="user", **fields):
    return StoredTrajectory(messages=[{"role": role, "content": content, **fields}])


def called(arguments, name="lookup"):
    call = {"id": "call_42", "type": "function", "function": {"name": name, "arguments": arguments}}
    return said("", "assistant", tool_calls=[call])


def failed(message, kind="ValueError", traceback=""):
    return StoredTrajectory(exception={"type": kind, "message": message, "traceback": traceback})


def sampled(*parts, **fields):
    return StoredTrajectory(observations=(turn(), turn(message=Message("assistant", *parts, **fields))))


def everywhere(text):
    """A rollout for each place and shape in which the text can be stored."""
    text = f"left {text} right"
    history = {"messages": [{"role": "user", "content": text}], "tools": None}
    return [
        said(text),
        said(text, "tool"),
        said(json.dumps({"rows": [text]}), "tool"),
        said("", "assistant", reasoning_content=text),
        said(None, "assistant", refusal=text),
        said([{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": "data:,"}}]),
        said({"rows": [text]}, "tool"),
        StoredTrajectory(messages=[text]),
        StoredTrajectory(messages=[{"type": "function_call_output", "output": text}]),
        called(text),
        called(json.dumps({"query": text})),
        called(json.dumps({"query": text}, ensure_ascii=False)),
        called({"query": text}),
        called("{}", name=text),
        sampled(text),
        sampled("", text),
        sampled(calls=(ToolCall("call", "lookup", json.dumps({"query": text})),)),
        StoredTrajectory(additional_histories=[history]),
        StoredTrajectory(logs=["first", text]),
        StoredTrajectory(metadata={"note": text}),
        StoredTrajectory(teacher_context=text),
        failed(text),
        failed("", traceback=text),
    ]


@pytest.mark.parametrize(
    ("text", "near_miss"),
    [
        ("needle", "need le"),
        ('say "hi"', "say hi"),
        ("it's 100%", "it's 1000"),
        ("a_b", "axb"),
        ("C:\\new\\table", "C:/new/table"),
        ("^(a|b)+.*[c]{2}$", "acc"),
        ("\\E\\Q\\", "EQ"),
        ("two\nlines\tand\x00", "two lines and"),
        ("<b>&amp;</b>", "<b>&</b>"),
        ("Zürich ΟΔΟΣ Москва", "Zurich ΟΔΟΣ Москва"),
        ("漢字 हिन्दी مرحبا 🎲", "漢字 हिन्दी مرحبا 🎯"),
    ],
)
def test_text_is_found_literally_in_every_place(tmp_path, text, near_miss):
    members = everywhere(text)
    store(tmp_path, *members, *everywhere(near_miss))
    get = reader(tmp_path)
    for query in (text, text.upper(), text.lower(), unicodedata.normalize("NFD", text)):
        matches, counts = found(get, text=query)
        assert [match["rollout"] for match in matches] == list(range(len(members)))
        assert counts == [[1, "train", len(members), 2 * len(members)]]
        assert all(match["excerpt"]["before"].endswith("left ") for match in matches)
    assert matches[0]["excerpt"] == {"place": "user", "before": "left ", "match": text, "after": " right"}
    assert rollouts(get, text=text, sampled=True) == [14, 15, 16]


@pytest.mark.parametrize(
    "text",
    ["role", "assistant", "content", "function", "42", "name", "u00e9", "00e9", "\\", '"', "null", "seed"],
)
def test_keys_ids_and_escapes_are_not_text(tmp_path, text):
    plain = "\name é"
    history = {"messages": [], "tools": [{"function": {"name": text}}]}
    others = [StoredTrajectory(logs=[plain], additional_histories=[history]), failed(plain)]
    store(tmp_path, said(plain), called(plain), sampled(plain), *others, said(text))
    assert rollouts(reader(tmp_path), text=text) == [5]


def test_random_text_is_found_exactly_where_python_finds_it(tmp_path):
    rng = random.Random(0)

    def text(length):
        return "".join(rng.choices('nu0"\\\n :é🎲', k=length))

    texts = [text(6) for _ in range(60)]
    kinds = (said, called, sampled, lambda text: StoredTrajectory(logs=[text]))
    store(tmp_path, *(kinds[at % 4](one) for at, one in enumerate(texts)))
    get = reader(tmp_path)
    for query in {text(2) for _ in range(40)}:
        forms = (query, json.dumps(query)[1:-1], json.dumps(query, ensure_ascii=False)[1:-1])
        assert rollouts(get, text=query) == [
            at for at, one in enumerate(texts) if any(x in one for x in forms)
        ]


def test_the_other_conditions_alone_and_together(tmp_path):
    calls = (ToolCall("call", "lookup", "{}"),)
    long = (turn(message=Message("assistant", calls=calls)), turn(finish_reason="length"))
    store(
        tmp_path,
        StoredTrajectory(reward=0.5, turn_rewards=[0.25, 0.25], observations=long),
        StoredTrajectory(reward=0.5, tools=[{"function": {"name": "lookup"}}], logs=["lookup length"]),
        called("{}"),
        called("{}", name="lookup_all"),
        failed("no forecast", "KeyError", traceback="while handling a ValueError"),
        failed("bad"),
    )
    get = reader(tmp_path)
    for query, expected in (
        ({}, [0, 1, 2, 3, 4, 5]),
        ({"tool": "LOOKUP"}, [0, 2]),
        ({"finish": "length"}, [0]),
        ({"min": 1}, [0]),
        ({"min": 0.5, "max": 0.5}, [1]),
        ({"failed": True}, [4, 5]),
        ({"failed": False}, [0, 1, 2, 3]),
        ({"exception": "valueerror"}, [5]),
        ({"exception": "KeyError: no f"}, [4]),
        ({"text": "lookup", "max": 0.9}, [1]),
        ({"text": "lookup", "tool": "lookup", "finish": "aborted"}, []),
    ):
        assert rollouts(get, **query) == expected, query
    assert "at most 500 characters" in get("search", 400, run=RUN, text="x" * 501)["error"]
    assert rollouts(get, text="é🎲" * 250) == []


def test_slices_and_pages_cover_each_match_once_and_lead_to_it(tmp_path, monkeypatch):
    for name, value in (("_SLICE_SECONDS", 0), ("_THREADS", 2), ("_FILES_PER_THREAD", 2)):
        monkeypatch.setattr(search, name, value)
    with writer(tmp_path) as run:
        for step in range(5):
            for part in "ab":
                groups = [StoredGroup([said("miss"), said(f"hit {step}{part}")], {"logs": [f"note {step}"]})]
                run.log_trajectories("a/b", step, [StoredGroup([]), *groups])
        run.log_trajectories("val", 2, [StoredGroup([said("hit")])])
    get = reader(tmp_path)
    assert get("search", run=RUN, text="hit")["below"] == 3
    matches, counts = found(get, text="hit", split="a/b")
    assert counts == [[step, "a/b", 2, 4] for step in (4, 3, 2, 1, 0)]
    places = [{key: match[key] for key in ("step", "split", "group", "rollout")} for match in matches]
    opened = [get("rollout", run=RUN, **place)["conversations"][0][0]["content"] for place in places]
    assert opened == [f"hit {step}{part}" for step in (4, 3, 2, 1, 0) for part in "ab"]
    assert get("search", run=RUN, text="hit", skip=1, limit=2)["matches"] == matches[1:3]
    assert found(get, text="hit", first=1, last=1)[0] == matches[6:8]
    assert len(found(get, text="note 3")[0]) == 4

    run.run.trajectories_file("a/b", 4).write_bytes(b"damaged")
    part = get("search", run=RUN, text="hit")
    assert "0004.parquet" in part["problems"][0] and part["counts"][0] == [4, "a/b", 1, 2]


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_every_stored_format_can_be_searched(version):
    get = reader(STORED.with_name(version))
    for query, expected in (
        ({"text": "paint it RED"}, [0, 1]),
        ({"text": '{"colour": "', "sampled": True}, [0, 1]),
        ({"tool": "paint", "finish": "length", "min": 1}, [1]),
        ({"exception": "no paint"}, [2]),
    ):
        assert rollouts(get, run=ERRAND, split="train", **query) == expected, query
    (task,) = get("tasks", run=ERRAND)["tasks"]
    assert (task["title"], task["rollouts"], task["kind"]) == ("Paint it red.", 3, "mixed")


def test_a_real_runs_choices_and_captured_turns(trained):
    get = reader(trained)
    for text, place in (("will call a tool", "reasoning"), ('"city": "paris"', "call"), ("SUNNY", "result")):
        matches, _ = found(get, WEATHER, text=text, split="train")
        assert {match["excerpt"]["place"] for match in matches} == {place} and len(matches) == 9
    (match,), _ = found(get, WEATHER, text="foggy", failed=True)
    shown = get("rollout", run=WEATHER, **{key: match[key] for key in ("step", "split", "group", "rollout")})
    assert (shown["turn_count"], shown["exception"]["message"]) == (2, "no forecast")


@pytest.mark.parametrize("column", [".logprobs.", ".prompt_added."])
def test_links_open_the_right_group_though_an_earlier_file_has_damaged_tokens(tmp_path, column):
    def group(text):
        member = StoredTrajectory(messages=[{"role": "user", "content": text}], observations=(turn(),))
        return StoredGroup([member])

    with writer(tmp_path) as run:
        first = run.log_trajectories("train", 1, [group("wanted first"), group("other")])
        run.log_trajectories("train", 1, [group("wanted second"), group("third"), group("fourth")])
    chunks = pq.read_metadata(first).row_group(0)
    (chunk,) = (x for x in map(chunks.column, range(chunks.num_columns)) if column in x.path_in_schema)
    data = bytearray(first.read_bytes())
    data[(chunk.dictionary_page_offset or chunk.data_page_offset) + chunk.total_compressed_size - 1] ^= 0xFF
    first.write_bytes(data)

    get = reader(tmp_path)
    matches, _ = found(get, text="wanted")
    assert matches[-1]["title"] == "wanted second"
    place = {"run": RUN, "step": 1, "split": "train"}
    for match in matches:
        opened = get("group", **place, group=match["group"])
        assert opened["opening"][0]["content"] == match["title"]
    sides = {"a": 1, "a_split": "train", "b": 1, "b_split": "train"}
    (pair,) = get("pairs", run=RUN, task=opened["task"], **sides)["pairs"]
    assert pair["sides"][0]["group"] == matches[-1]["group"]
