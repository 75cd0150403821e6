# 128 chips that train, and 64 that sample. The trainer's Python has MindSpeed and Megatron, and the samplers' vLLM.
store: {url: "s3://rl-runs", endpoint: "https://storage.example"}
job: job.yaml
defaults:
  family: npu
  card: 910C
  cards: 16
  host_memory_gib: 2048
  fabric: roce
  work_dir: /data/yeto
nodes:
  - {ssh: train-0.example, role: trainer, python: /opt/conda/envs/mindspeed/bin/python}
  - {ssh: train-1.example, role: trainer, python: /opt/conda/envs/mindspeed/bin/python}
  - {ssh: train-2.example, role: trainer, python: /opt/conda/envs/mindspeed/bin/python}
  - {ssh: train-3.example, role: trainer, python: /opt/conda/envs/mindspeed/bin/python}
  - {ssh: train-4.example, role: trainer, python: /opt/conda/envs/mindspeed/bin/python}
  - {ssh: train-5.example, role: trainer, python: /opt/conda/envs/mindspeed/bin/python}
  - {ssh: train-6.example, role: trainer, python: /opt/conda/envs/mindspeed/bin/python}
  - {ssh: train-7.example, role: trainer, python: /opt/conda/envs/mindspeed/bin/python}
  - {ssh: sample-0.example, role: sampler, python: /opt/conda/envs/vllm/bin/python, engine: {data_parallel: 4}}
  - {ssh: sample-1.example, role: sampler, python: /opt/conda/envs/vllm/bin/python, engine: {data_parallel: 4}}
  - {ssh: sample-2.example, role: sampler, python: /opt/conda/envs/vllm/bin/python, engine: {data_parallel: 4}}
  - {ssh: sample-3.example, role: sampler, python: /opt/conda/envs/vllm/bin/python, engine: {data_parallel: 4}}
