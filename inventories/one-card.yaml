# The quick start with one node that trains and samples in turns. For a card, change `family`, and add `card` and `cards`.
#   yeto rl launch --node-inventory inventories/one-card.yaml
store: file://runs
job: job.yaml
nodes:
  - {name: solo, ssh: local, role: both, family: cpu, host_memory_gib: 12, format: bf16}
