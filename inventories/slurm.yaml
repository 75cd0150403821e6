# Inside a Slurm job, whose nodes are taken in this order.
store: file:///scratch/rl-runs  # a folder that every node mounts, or a bucket
defaults:
  family: cuda
  card: H200
  cards: 8  # this and the memory default to what the job was given; with them, `plan` works outside a job too
  host_memory_gib: 2000
  fabric: ib
  work_dir: /scratch/yeto-work  # best on each node's own disk
nodes:
  - {role: trainer, count: 2}
  - {role: sampler, count: 2}
