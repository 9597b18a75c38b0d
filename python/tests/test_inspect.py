"""The Inspect adapter's conversions. Whole tasks are run in tests/e2e/inspect.rs."""

import json
import math
from copy import deepcopy
from dataclasses import dataclass

import pytest
from evalq._inspect import imports, messages, records, rows
from evalq._inspect.settings import settings, unsent_stops
from inspect_ai.dataset import MemoryDataset, Sample
from inspect_ai.model import ChatMessageTool, ChatMessageUser, ContentAudio, ContentImage, ContentText, GenerateConfig
from inspect_ai.scorer import Score
from inspect_ai.tool import ToolCallError, ToolFunction

CONFIG = GenerateConfig(max_tokens=9, temperature=0, stop_seqs=["END"], seed=1, max_connections=3)


@pytest.mark.parametrize(
    ("api", "model", "choice", "expected"),
    [
        ("openai-chat", "m", "any", {"temperature": 0, "stop": ["END"], "seed": 1, "tool_choice": "required"}),
        ("openai-responses", "gpt-4.1", "auto", {"temperature": 0}),
        ("openai-responses", "gpt-6-luna", ToolFunction("f"), {"tool_choice": {"type": "function", "name": "f"}}),
        (
            "anthropic",
            "m",
            ToolFunction("f"),
            {"stop_sequences": ["END"], "tool_choice": {"type": "tool", "name": "f"}},
        ),
        ("anthropic", "m", None, {"stop_sequences": ["END"]}),
    ],
)
def test_settings_are_put_in_each_apis_words(api, model, choice, expected):
    assert settings(api, model, CONFIG, choice) == {"max_tokens": 9, **expected}


def test_reasoning_is_asked_for_in_each_apis_words():
    config = GenerateConfig(reasoning_effort="low", extra_body={"own": 1})
    assert [settings(api, "m", config, None) for api in ("openai-chat", "openai-responses", "anthropic")] == [
        {"reasoning_effort": "low", "own": 1},
        {"reasoning": {"effort": "low"}, "own": 1},
        {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}, "own": 1},
    ]


def test_reasoning_is_asked_for_only_as_the_model_takes_it():
    config = GenerateConfig(reasoning_effort="medium")
    assert [settings(api, "gpt-4.1", config, None) for api in ("openai-chat", "openai-responses")] == [{}, {}]
    older = settings("anthropic", "claude-sonnet-4-5", config, None)
    assert older["thinking"]["type"] == "enabled"
    assert older["thinking"]["budget_tokens"] < older["max_tokens"]
    both = GenerateConfig(reasoning_effort="medium", reasoning_tokens=4096)
    assert settings("anthropic", "claude-sonnet-4-6", both, None)["thinking"] == {"type": "adaptive"}


@pytest.mark.parametrize(("tag", "is_kept"), [("reasoning", True), ("think", False)])
def test_a_tag_that_a_task_may_ask_for_stays_in_the_text(tag, is_kept):
    written = f"<{tag}>Hm</{tag}>\nYes"
    for raw in [{"role": "assistant", "content": written}, [{"type": "text", "text": written}]]:
        reply = messages.as_inspect_reads({"content": "Yes", "reasoning": "Hm", "raw": raw}, [])
        assert (reply["content"], reply["reasoning"]) == ((written, None) if is_kept else ("Yes", "Hm"))


def test_a_reply_is_cut_at_a_stop_sequence_that_could_not_be_sent():
    for model, expected in [("gpt-4.1", "Yes "), ("gpt-6-luna", "Yes END no")]:
        stops = unsent_stops("openai-responses", model, CONFIG)
        assert messages.as_inspect_reads({"content": "Yes END no"}, stops)["content"] == expected
    refusal = {"content": "No. Never.", "stop": "refusal"}
    assert messages.as_inspect_reads(refusal, ["."]) == refusal


def test_a_providers_own_json_goes_back_only_with_an_unchanged_message():
    call = {"id": "1", "name": "f", "arguments": '{ "a":1}'}
    reply = {"content": "Hi", "reasoning": "Hm", "tool_calls": [call], "raw": {"signed": True}}
    message = messages.to_output("m", reply, []).message
    replies = {message.id: messages.remember(reply, message)}
    assert messages.to_evalq(message, replies)["raw"] == {"signed": True}
    message.tool_calls[0].arguments["a"] = 2
    assert messages.to_evalq(message, replies)["raw"] is None
    call["arguments"] = "2"
    assert messages.to_evalq(message, {message.id: messages.remember(reply, message)})["raw"] is None


def test_images_keep_their_places_and_audio_is_refused():
    parts = [ContentText(text="é"), ContentImage(image="data:image/png;base64,AAAA"), ContentText(text="b")]
    shown = messages.to_evalq(ChatMessageUser(content=parts), {})
    assert (shown["content"], shown["images"]) == ("é\nb", [{"media_type": "image/png", "data": "AAAA", "at": 2}])
    failed = ChatMessageTool(content="", error=ToolCallError("timeout", "Too slow."))
    assert messages.to_evalq(failed, {})["content"] == "Error: Too slow."
    with pytest.raises(NotImplementedError, match="audio"):
        messages.check_sendable([ChatMessageUser(content=[ContentAudio(audio="a.wav", format="wav")])])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("P", {"s": 0.5}),
        (True, {"s": 1}),
        ("7.5", {"s": 7.5}),
        ("maybe", {"s": None}),
        (math.nan, {"s": None}),
        ({"a": "C", "label": "cat", "b": math.nan}, {"s.a": 1, "s.b": None}),
        ([1, "no"], {"s.0": 1, "s.1": 0}),
    ],
)
def test_only_what_is_a_number_is_scored(value, expected):
    assert {name: score["value"] for name, score in records._numbers("s", Score(value=value)).items()} == expected


def test_a_row_gives_its_sample_back_with_what_json_cannot_hold():
    samples = [
        Sample("a", id=1, metadata={"pair": (1, 2), "by": {3: math.inf}}),
        Sample("b", id="x", metadata={"n": 1}),
    ]
    stored = json.loads(json.dumps([rows.to_row(sample, []) for sample in samples], allow_nan=False))
    assert [rows.from_row(row, lambda: rows.objects_in(MemoryDataset(samples[::-1]))) for row in stored] == samples
    with pytest.raises(NotImplementedError, match="metadata"):
        rows.from_row(stored[0], dict)


@dataclass
class Holder:
    held: object


@pytest.mark.parametrize(
    "wrap", [lambda it: it, lambda it: [{"in": it}], Holder, lambda it: Sample("", metadata={"in": it})]
)
@pytest.mark.parametrize(
    ("submitted", "rebuilt", "other"),
    [
        ({0, 8}, {8, 0}, {0, 9}),
        ({0: "a", 8: "b"}, {0: "a", 8: "b"}, {8: "b", 0: "a"}),
        (ChatMessageUser(content="Sure?"), ChatMessageUser(content="Sure?"), ChatMessageUser(content="Why?")),
    ],
)
def test_metadata_is_found_again_though_set_order_and_message_ids_differ(wrap, submitted, rebuilt, other):
    first, *built = (Sample("a", metadata={"it": wrap(value)}) for value in (submitted, rebuilt, other))
    found = rows.from_row(rows.to_row(first, []), lambda: rows.objects_in(MemoryDataset(built)))
    assert repr(found.metadata) == repr(deepcopy(built[0].metadata))


def test_samples_that_differ_only_in_their_objects_each_keep_their_own():
    samples = [Sample("a", id=1, metadata={"check": min}), Sample("a", id=2, metadata={"check": max})]
    objects = rows.objects_in(MemoryDataset(samples))
    assert [rows.from_row(rows.to_row(sample, []), lambda: objects) for sample in samples] == samples
    renumbered = rows.to_row(Sample("a", id=3, metadata={"check": max}), [])
    assert rows.from_row(renumbered, lambda: rows.objects_in(MemoryDataset(samples[1:]))).metadata == {"check": max}


def test_a_file_that_a_worker_lacks_is_not_taken_for_its_content(tmp_path):
    (file := tmp_path / "data").write_text("1")
    row = rows.to_row(Sample("a", files={"data": str(file)}), [])
    file.unlink()
    with pytest.raises(FileNotFoundError):
        rows.from_row(row, dict)


def test_a_tasks_own_modules_are_followed_into_packages(tmp_path):
    sources = {
        "task.py": "import json\nfrom tools import search\ndef late(): import near",
        "near.py": "",
        "unused.py": "",
        "tools/__init__.py": "",
        "tools/search.py": "from . import rank\nfrom .deep.parse import *",
        "tools/rank.py": "import task",
        "tools/deep/parse.py": "",
    }
    for name, source in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    found = imports.own_files(tmp_path / "task.py", tmp_path, None)
    assert {str(file.relative_to(tmp_path)) for file in found} == sources.keys() - {"unused.py"}
