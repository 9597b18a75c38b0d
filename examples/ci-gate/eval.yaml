# A regression gate for a prompt. `evalq run` exits with 4 when `require` is missed, which fails a CI job.
name: ticket-routing
model: openai/gpt-6-luna

dataset: tickets.csv
system: Route the support ticket. Reply with one word, which is billing, bug or account.
input: "{{ row.ticket }}"
target: "{{ row.team }}"
group_by: row.team
budget: {tokens: 100000}

scorers:
  routed: {type: exact}

require:
  # Where runs are kept between jobs, add `no_worse_than: RUN` with the id of the last good one.
  routed: {min: 0.85}
  max_errored: 0
