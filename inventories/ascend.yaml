# All Ascend, without containers. yeto sources CANN's set_env.sh itself.
store: {url: "s3://rl-runs", endpoint: "https://storage.example"}
defaults:
  family: npu
  card: 910C
  cards: 16  # an A3 node has eight cards of two chips, and the runtime counts chips
  host_memory_gib: 2048
  fabric: roce
  interface: enp23s0f3
  python: /opt/conda/envs/rl/bin/python
  work_dir: /data/yeto  # a sampler keeps two copies of the release here
nodes:
  - {ssh: a3-0.example, role: trainer}
  - {ssh: a3-1.example, role: trainer}
  - {ssh: a3-2.example, role: trainer}
  - {ssh: a3-3.example, role: trainer}
  - {ssh: a3-4.example, role: sampler, env: {HCCL_BUFFSIZE: 1024}}
  - {ssh: a3-5.example, role: sampler, env: {HCCL_BUFFSIZE: 1024}}
  - {ssh: a3-6.example, role: sampler, env: {HCCL_BUFFSIZE: 1024}}
  - {ssh: a3-7.example, role: sampler, env: {HCCL_BUFFSIZE: 1024}}
