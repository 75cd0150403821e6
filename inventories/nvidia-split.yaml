# One NVIDIA node, split between the trainer and a sampler.
store: {url: "s3://rl-runs", region: us-west-2}
nodes:
  - ssh: ubuntu@gpu-0.example
    family: cuda
    card: H200
    cards: 8
    host_memory_gib: 2000
    setup: ~/venv/bin/activate  # sourced before anything runs
    split:
      - {role: trainer, cards: [0, 1, 2, 3]}
      - {role: sampler, cards: [4, 5, 6, 7], format: bf16}  # the default is w8a8: vLLM on CUDA loads no w4a8 experts
