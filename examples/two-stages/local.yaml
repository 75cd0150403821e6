store: file://runs
job: job.yaml
defaults: {ssh: local, family: cpu, host_memory_gib: 10}
nodes:
  - {name: trainer-0, role: trainer, cards: 2}  # a process for each stage
  - {name: sampler-0, role: sampler, format: w4a8}
