"""A judge that sorts answers into right, wrong and not attempted, and the F-score of a run."""

from collections.abc import Sequence
from typing import Any

import evalq

PROMPT = """Compare an answer with the reference.

Question: {question}
Reference: {reference}
Answer: {answer}

Reply with one word. RIGHT: it gives the reference and nothing that contradicts it. WRONG: it contradicts the
reference, even with a hedge. DECLINED: it does neither."""


async def grade(trial: evalq.Trial) -> dict[str, Any]:
    prompt = PROMPT.format(question=trial.input, reference=trial.target, answer=trial.output)
    reply = await trial.generate(prompt, model=trial.params["judge"])
    verdict = reply.text.strip(" \n.*").upper()
    if reply.stop or verdict not in ("RIGHT", "WRONG", "DECLINED"):
        return {"value": None, "explanation": f"the judge gave no verdict: {reply.text}"}
    return {"value": verdict == "RIGHT", "attempted": verdict != "DECLINED", "answer": trial.output}


def f_score(trials: Sequence[Any]) -> float:
    """The harmonic mean of the share of all answers that are right, and the share of the attempts."""
    right = sum(trial.scores["grade"] for trial in trials)
    attempted = sum(trial.scores["grade.attempted"] for trial in trials)
    return float(2 * right / (len(trials) + attempted))
