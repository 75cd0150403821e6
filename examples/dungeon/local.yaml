# This machine's processor. Four bits would cost so small a model much of its skill at this game, so it gets eight.
store: file://runs
job: job.yaml
defaults: {ssh: local, family: cpu, host_memory_gib: 8}
nodes:
  - {name: trainer-0, role: trainer}
  - {name: sampler-0, role: sampler, format: w8a8}
