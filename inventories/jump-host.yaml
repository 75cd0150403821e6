# Nodes without internet, behind a jump host. Aliases and ProxyJump in your SSH config work just as well.
store: {url: "s3://rl-runs", endpoint: "https://storage.example"}
# wheelhouse: wheels  # where yeto's light dependencies come from, if this machine has no internet either
cards:
  - {name: L40, family: cuda, hbm_gib: 48}  # a card that the catalog lacks
defaults:
  jump: me@gate.example
  family: cuda
  card: L40
  cards: 4
  host_memory_gib: 512
  runtime: podman
  image: localhost/rl:latest
nodes:
  - {ssh: me@inner-0.example, role: trainer}
  - {ssh: me@inner-1.example, role: sampler}
