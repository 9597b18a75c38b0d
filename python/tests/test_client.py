"""Running evals and reading runs, as a notebook would."""

import json
import math
import os
import sys
from pathlib import Path

import evalq
import pytest
from support import echoes

pytestmark = pytest.mark.filterwarnings("error::evalq.RunWarning")


def test_a_file_is_run_and_read_back(anywhere):
    Path("sums.json").write_text(json.dumps(echoes("é😀", "wrong", "c", model="echo/other", group_by="row.input")))
    run = evalq.run(Path("sums.json"), model="echo/m", limit=2, epochs=2, concurrency=1)
    assert (run.name, run.model, run.state, run.ok, run.trials.completed) == ("sums", "echo/m", "completed", True, 4)
    assert (run.scores["ok"].mean, run.scores["ok"].groups["wrong"].mean, run.metrics) == (0.5, 0, {})
    assert evalq.load("latest").summary == evalq.load(run.id[:6]).summary == run.summary
    assert run.to_pandas()[["epoch", "score_ok"]].values.tolist() == [[1, 1], [2, 1], [1, 0], [2, 0]]
    assert run.to_arrow()["output"].to_pylist() == [trial["output"] for trial in run.results()]
    assert run.results()[0]["output"] == "é😀"
    assert run.id in repr(run) and run.id in run.report()


def test_a_dict_finds_its_files_in_the_current_folder_and_its_run_from_any():
    Path("rows.csv").write_text("input,target\na,a\n")
    run = evalq.run(echoes(dataset=Path("rows.csv")))
    assert sorted(os.listdir()) == [".evalq", "evalq.toml", "rows.csv"]
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    assert run.to_pandas()["score_ok"].tolist() == [1]


def test_a_priority_is_given_and_changed(anywhere):
    run = evalq.run(echoes("a"), priority=3)
    assert (run.owner, run.priority, run.set_priority(-2).priority) == (None, 3, -2)


def test_samples_are_chosen_by_id():
    run = evalq.run(echoes("a1", "a2", "-b", "c", id="{{ row.input }}"), sample=["a*", "-b"], skip="a1")
    assert [trial["sample_id"] for trial in run.results()] == ["a2", "-b"]


def test_an_errored_trial_is_warned_of_and_is_no_zero(anywhere, model):
    with pytest.warns(evalq.RunWarning, match="not today") as warned:
        run = evalq.run(echoes("a", "fail"))
    assert warned[0].filename == __file__
    assert (run.ok, run.trials.errored, run.scores["ok"].mean) == (False, 1, 1)
    assert math.isnan(run.to_pandas()["score_ok"][1])
    model.gate.set()
    assert run.retry().trials.completed == 2


def test_trials_are_followed_as_they_finish(cluster, model):
    [run] = evalq.submit(echoes("wait", "a"))
    trials = run.follow()
    first = next(trials)
    assert first["output"] == "a"
    # It would otherwise wait for the other trial.
    trials.close()
    model.gate.set()
    assert [trial["output"] for trial in run.follow(after=first["cursor"])] == ["wait"]


def test_following_warns_of_a_run_that_is_not_ok_and_raises_for_bad_input():
    with pytest.warns(evalq.RunWarning):
        run = evalq.run(echoes("fail"))
    with pytest.warns(evalq.RunWarning, match="not today"):
        assert [trial["state"] for trial in run.follow()] == ["errored"]
    with pytest.raises(evalq.InputError, match="--after"):
        next(run.follow(after=-1))


def test_a_missed_requirement_is_not_ok_and_a_run_can_be_scored_again():
    with pytest.warns(evalq.RunWarning, match="Requirement missed"):
        run = evalq.run(echoes("wrong", require={"ok": {"min": 1}}))
    again = run.rescore(echoes("wrong", target="wrong"))
    assert (run.ok, again.ok, again.scores["ok"].mean) == (False, True, 1)


def test_only_sweep_makes_several_runs():
    spec = echoes("a", input="{{ params.say }}", params={"say": ["a", "b"]})
    with pytest.raises(evalq.InputError, match="makes 2 runs"):
        evalq.run(spec)
    with pytest.raises(evalq.InputError, match="no runs yet"):
        evalq.load()
    assert evalq.run(spec, params={"say": "-x=y"}).params == {"say": "-x=y"}
    with pytest.warns(evalq.RunWarning):
        runs = evalq.sweep(spec, model=["echo/m", "echo/n"], params={"say": ["a", "fail"]})
    assert [(run.model, run.ok) for run in runs] == [
        (model, ok) for ok in (True, False) for model in ("echo/m", "echo/n")
    ]


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("missing.yaml", {}, "missing.yaml"),
        (echoes("a", scorer={}), {}, "`scorers`"),
        (echoes("a"), {"limt": 1}, "--limt"),
        (echoes("a"), {"sample": []}, "`sample` is an empty list"),
        (echoes("a"), {"limit": 0}, "at least 1"),
        (echoes("a", metrics={"m": {"function": len}}), {}, "file.py:name"),
        (echoes(math.nan), {}, "only JSON values"),
    ],
)
def test_bad_input_is_named(spec, options, message):
    with pytest.raises(evalq.InputError, match=message):
        evalq.run(spec, **options)


def test_a_coordinator_that_refuses_is_a_service_error(cluster, monkeypatch):
    monkeypatch.setenv("EVALQ_TOKEN", "wrong")
    with pytest.raises(evalq.ServiceError, match="token"):
        evalq.load()


def test_what_is_missing_is_named(monkeypatch):
    run = evalq.run(echoes("a"))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ModuleNotFoundError, match="pip install pyarrow"):
        run.to_arrow()
    monkeypatch.setenv("EVALQ_BINARY", "./no-such-binary")
    with pytest.raises(evalq.EvalqError, match="no-such-binary"):
        evalq.load()


def test_several_evals_reuse_a_run_and_make_a_table(anywhere):
    for name in "sums", "riddles":
        Path(f"{name}.json").write_text(json.dumps(echoes(name, epochs=2, reduce=["mean", "pass_at_2"])))
    first = evalq.run("sums.json")
    runs = evalq.sweep(["sums.json", Path("riddles.json")], reuse=first)
    assert [(run.name, run.reused_calls) for run in runs] == [("sums", 2), ("riddles", 0)]
    assert (runs[0].scores["ok"].reductions["pass_at_2"].mean, runs[1].eval()["epochs"]) == (1, 2)
    assert "| riddles | ok pass_at_2 | 1.000 |" in evalq.table(runs)
    assert runs[1].to_pandas()["row_input"].tolist() == ["riddles"] * 2


def test_a_trial_is_forked():
    fork = evalq.run(echoes("a")).fork(1, turn=1, say="Again.", epochs=2, limits={"turns": 5})
    assert (fork.reused_calls, fork.summary["forked_from"]["turn"], fork.eval()["limits"]["turns"]) == (2, 1, 5)
    assert fork.results()[0]["messages"][2] == {"role": "user", "content": "Again."}
