# Nodes that SkyPilot rents for the run. It writes an SSH alias for each: NAME, NAME-worker1, NAME-worker2 and so on.
store: {url: "s3://rl-runs", region: us-west-2}
provision: |
  sky launch --yes --cluster "yeto-$YETO_RUN" --num-nodes "$YETO_NODES" --gpus H100:8 --disk-size 1000 \
    -- 'python3 -m venv ~/venv && ~/venv/bin/pip install vllm' >&2
  echo "yeto-$YETO_RUN"
  seq -f "yeto-$YETO_RUN-worker%g" 1 $((YETO_NODES - 1))
release: sky down --yes "yeto-$YETO_RUN"
defaults:
  family: cuda
  card: H100
  cards: 8
  host_memory_gib: 1000
  setup: ~/venv/bin/activate
  price_per_hour: 32
nodes:
  - {role: trainer, count: 1}
  - {role: sampler, count: 2}
