# siiRL's Ascend quick start, on one node that trains and samples in turns. The data is GSM8K in verl's parquet files.
#   yeto rl plan --node-inventory examples/siirl-gsm8k/nodes.yaml --rehearse
# docs/colocation.md has a command that scales it down to a CPU.
model: Qwen/Qwen2.5-0.5B-Instruct
data: ~/data/gsm8k/train.parquet
reward: gsm8k
epochs: 1
optimizer: {lr: 5.0e-8}
algorithm: {kl_weight: 0.001, kl_estimator: low_var_kl}
rollout: {prompts_per_step: 1024, answers_per_prompt: 5, max_prompt_tokens: 1024, max_new_tokens: 1024}
trainer: {mini_batches: 32}  # of 32 prompts each
validation: {data: ~/data/gsm8k/test.parquet, every: 5}
