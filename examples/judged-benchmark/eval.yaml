# Short factual questions, where declining is better than being wrong. A judge with a prompt of its own sorts the
# answers, and the F-score weighs how many are right against how many of the attempts are.
name: judged-benchmark
model: openai/gpt-6-luna

dataset:
  - {input: "Which element has the atomic number 74?", target: Tungsten}
  - {input: "In which year did the Treaty of Tordesillas divide the new lands?", target: "1494"}
  - {input: "What is the capital of Burkina Faso?", target: Ouagadougou}
  - {input: "Who wrote the novel Pedro Páramo?", target: Juan Rulfo}
system: Answer in a few words. If you do not know, say so.

params: {judge: openai/gpt-6.2-sol}
scorers:
  grade: {type: python, function: "grading.py:grade"}
metrics:
  f_score: {function: "grading.py:f_score"}
