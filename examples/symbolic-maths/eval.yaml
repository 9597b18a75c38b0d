# Answers that count as right in any equal form. The scorer needs `pip install sympy`.
name: symbolic-maths
model: openai/gpt-6-luna

dataset:
  - {problem: "Expand (x + 1)^2.", answer: "x^2 + 2*x + 1"}
  - {problem: "Differentiate x*sin(x) with respect to x.", answer: "sin(x) + x*cos(x)"}
  - {problem: "Write 1/(sqrt(3) - 1) with a whole number as its denominator.", answer: "(sqrt(3) + 1)/2"}
  - {problem: "What is the sum of the first n odd numbers?", answer: "n^2"}
input: |
  {{ row.problem }}
  End with a line such as `ANSWER: 3*x^2 + sqrt(2)`, in plain text.
target: "{{ row.answer }}"

scorers:
  equal: {type: python, function: "maths.py:equal", timeout: 10}
