# Launch it on the node itself, in vllm-ascend's environment.
store: file://runs
job: job.yaml
nodes:
  - {name: a3, ssh: local, role: both, family: npu, card: 910C, cards: 16, host_memory_gib: 1024}
