"""Scores an answer by whether SymPy can show that it equals the target."""

import re
from tokenize import TokenError
from typing import Any

import evalq
import sympy
from sympy.parsing import sympy_parser

# SymPy's parser evaluates its text as Python, so only arithmetic on these names gets that far.
ARITHMETIC = re.compile(r"(?:sqrt|sin|cos|tan|exp|log|pi|[a-z](?![a-z])|\.?\d|[-+*/^() ])+")
RULES = (*sympy_parser.standard_transformations, sympy_parser.convert_xor, sympy_parser.implicit_multiplication)


def parse(text: str) -> Any:
    return sympy_parser.parse_expr(text, transformations=RULES)


def equal(trial: evalq.PlainTrial) -> dict[str, Any]:
    answers = re.findall(r"ANSWER:(.+)", trial.output)
    answer = answers[-1].strip(" `$") if answers else ""
    if not ARITHMETIC.fullmatch(answer):
        raise evalq.Unreadable("there is no `ANSWER:` line with plain arithmetic")
    target = parse(trial.target)
    try:
        difference = parse(answer) - target
    except (SyntaxError, TokenError, TypeError) as error:
        raise evalq.Unreadable(f"`{answer}` is not an expression") from error
    return {"value": sympy.simplify(difference) == 0, "answer": answer}
