# Teaches the quick start's sums by example, on a CPU in about a minute. The inventory's sampler is left alone.
#   yeto rl launch --node-inventory inventories/local.yaml --job examples/sft/job.yaml --run warm
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: ../../inventories/sums.jsonl
algorithm: {name: sft}
epochs: 4
optimizer: {lr: 1.0e-4, schedule: linear, weight_decay: 0}
rollout: {prompts_per_step: 12}
validation: {hold_out: 9, every: 8}
