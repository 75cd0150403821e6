# T-Head PPU trainers at one site, and Ascend samplers at another. They share nothing but the bucket.
store:
  url: oss://rl-runs/moe
  region: cn-hangzhou  # the keys come from OSS_ACCESS_KEY_ID and OSS_ACCESS_KEY_SECRET, or from `credentials_file`
defaults:
  runtime: docker
  fabric: roce
  interface: bond0
  mounts: ["/models:/models:ro"]
nodes:
  - &ppu
    name: ppu-0
    ssh: root@ppu-0.example
    role: trainer
    family: ppu
    card: 810E
    cards: 16
    hbm_gib: 96
    host_memory_gib: 2048
    image: "ppu-train:2.1"
    mounts: ["/models:/models:ro", /checkpoints]
    price_per_hour: 41
    store: {endpoint: "https://s3.oss-cn-hangzhou-internal.aliyuncs.com"}  # this site is inside the bucket's region
  - {<<: *ppu, name: ppu-1, ssh: root@ppu-1.example}
  - {<<: *ppu, name: ppu-2, ssh: root@ppu-2.example}
  - {<<: *ppu, name: ppu-3, ssh: root@ppu-3.example}
  # Each sampler node is an island. An MoE model is served in W4A8 here, and a dense model in W8A8.
  - &npu
    name: npu-0
    ssh: ops@npu-0.example:2222
    role: sampler
    family: npu
    card: 910B3
    cards: 8
    hbm_gib: 64
    host_memory_gib: 1536
    image: "vllm-ascend:0.30"
  - {<<: *npu, name: npu-1, ssh: "ops@npu-1.example:2222"}
