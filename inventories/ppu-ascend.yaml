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
    tflops: 123  # as users report it; the plan's estimate of a step rests on this and the next
    fabric_gbit_s: 1600
    price_per_hour: 41
    store: {endpoint: "https://s3.oss-cn-hangzhou-internal.aliyuncs.com"}  # this site is inside the bucket's region
  - {<<: *ppu, name: ppu-1, ssh: root@ppu-1.example}
  - {<<: *ppu, name: ppu-2, ssh: root@ppu-2.example}
  - {<<: *ppu, name: ppu-3, ssh: root@ppu-3.example}
  - {<<: *ppu, name: ppu-4, ssh: root@ppu-4.example}
  - {<<: *ppu, name: ppu-5, ssh: root@ppu-5.example}
  - {<<: *ppu, name: ppu-6, ssh: root@ppu-6.example}
  - {<<: *ppu, name: ppu-7, ssh: root@ppu-7.example}
  - {<<: *ppu, name: ppu-8, ssh: root@ppu-8.example}
  - {<<: *ppu, name: ppu-9, ssh: root@ppu-9.example}
  - {<<: *ppu, name: ppu-10, ssh: root@ppu-10.example}
  - {<<: *ppu, name: ppu-11, ssh: root@ppu-11.example}
  - {<<: *ppu, name: ppu-12, ssh: root@ppu-12.example}
  - {<<: *ppu, name: ppu-13, ssh: root@ppu-13.example}
  - {<<: *ppu, name: ppu-14, ssh: root@ppu-14.example}
  - {<<: *ppu, name: ppu-15, ssh: root@ppu-15.example}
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
    image: "vllm-ascend:0.35"
  - {<<: *npu, name: npu-1, ssh: "ops@npu-1.example:2222"}
  - {<<: *npu, name: npu-2, ssh: "ops@npu-2.example:2222"}
  - {<<: *npu, name: npu-3, ssh: "ops@npu-3.example:2222"}
  - {<<: *npu, name: npu-4, ssh: "ops@npu-4.example:2222"}
  - {<<: *npu, name: npu-5, ssh: "ops@npu-5.example:2222"}
  - {<<: *npu, name: npu-6, ssh: "ops@npu-6.example:2222"}
  - {<<: *npu, name: npu-7, ssh: "ops@npu-7.example:2222"}
  - {<<: *npu, name: npu-8, ssh: "ops@npu-8.example:2222"}
  - {<<: *npu, name: npu-9, ssh: "ops@npu-9.example:2222"}
  - {<<: *npu, name: npu-10, ssh: "ops@npu-10.example:2222"}
  - {<<: *npu, name: npu-11, ssh: "ops@npu-11.example:2222"}
  - {<<: *npu, name: npu-12, ssh: "ops@npu-12.example:2222"}
  - {<<: *npu, name: npu-13, ssh: "ops@npu-13.example:2222"}
  - {<<: *npu, name: npu-14, ssh: "ops@npu-14.example:2222"}
  - {<<: *npu, name: npu-15, ssh: "ops@npu-15.example:2222"}
