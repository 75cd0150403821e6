# The quick start: one trainer and one sampler on this machine's processor.
#   yeto rl launch --node-inventory inventories/local.yaml
store: file://runs  # a folder beside this file
job: job.yaml
defaults: {ssh: local, family: cpu, host_memory_gib: 8}
nodes:
  - {name: trainer-0, role: trainer}  # `cards: 2` would shard the model over two processes
  - {name: sampler-0, role: sampler, format: w4a8}  # four bits, as on Ascend; a dense model's default is w8a8
