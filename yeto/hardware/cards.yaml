# Per device, as the runtime counts them. `names` are the other spellings that tools and makers print.
# Whole names match, never prefixes: H20 and H200, or 910B4 and 910B4-1, are different cards.
# `tflops` are the BF16 peaks that verl uses, so that MFUs compare.
# `memory_gb_s` and `link_gb_s` are NVIDIA's figures for the SXM boards. The link's is half of NVLink's two-way figure.
- {name: 910B1, family: npu, hbm_gib: 64, tflops: 354}
- {name: 910B2, family: npu, hbm_gib: 64, tflops: 354}
- {name: 910B2C, family: npu, hbm_gib: 64, tflops: 354}
- {name: 910B3, family: npu, hbm_gib: 64, tflops: 354}
- {name: 910B4, family: npu, hbm_gib: 32, tflops: 354}
- {name: 910B4-1, family: npu, hbm_gib: 64, tflops: 354}
- name: 910C
  family: npu
  hbm_gib: 64
  tflops: 354
  names: [Ascend910_9391, Ascend910_9392, Ascend910_9381, Ascend910_9382, Ascend910_9372, Ascend910_9362]
# Each 950 also comes with less memory, 112 and 84 GiB. An idle one uses up to 5,900 MiB.
- {name: 950PR, family: npu, hbm_gib: 128, tflops: 432, busy_mib: 7168}
- {name: 950DT, family: npu, hbm_gib: 96, tflops: 486, busy_mib: 7168}
- {name: 810E, family: ppu, hbm_gib: 96}
- {name: M890, family: ppu, hbm_gib: 144, names: [M890P]}
- name: A100
  family: cuda
  hbm_gib: 80
  tflops: 312
  memory_gb_s: 2039
  link_gb_s: 300
  capability: 8.0
  names: [A100-80GB, A100-SXM4-80GB, A100 80GB PCIe, A100-PCIE-80GB]
- {name: A100-40GB, family: cuda, capability: 8.0, hbm_gib: 40, tflops: 312,
   memory_gb_s: 1555, link_gb_s: 300, names: [A100-SXM4-40GB, A100-PCIE-40GB]}
- {name: A800, family: cuda, capability: 8.0, hbm_gib: 80, tflops: 312,
   memory_gb_s: 2039, link_gb_s: 200, names: [A800-80GB, A800-SXM4-80GB, A800 80GB PCIe]}
- {name: H100, family: cuda, capability: 9.0, hbm_gib: 80, tflops: 989,
   memory_gb_s: 3350, link_gb_s: 450, names: [H100 80GB, H100 80GB HBM3, H100 SXM, H100 PCIe]}
- {name: H800, family: cuda, capability: 9.0, hbm_gib: 80, tflops: 989,
   memory_gb_s: 3350, link_gb_s: 200, names: [H800 PCIe]}
- {name: H20, family: cuda, capability: 9.0, hbm_gib: 96, tflops: 148,
   memory_gb_s: 4000, link_gb_s: 450}
- {name: H20-3e, family: cuda, capability: 9.0, hbm_gib: 141, tflops: 148,
   memory_gb_s: 4800, link_gb_s: 450}
- {name: H200, family: cuda, capability: 9.0, hbm_gib: 141, tflops: 989,
   memory_gb_s: 4800, link_gb_s: 450, names: [H200 NVL]}
- {name: B200, family: cuda, capability: 10.0, hbm_gib: 180}
- {name: L20, family: cuda, capability: 8.9, hbm_gib: 48}
- {name: L40S, family: cuda, capability: 8.9, hbm_gib: 48}
- {name: RTX 4090, family: cuda, capability: 8.9, hbm_gib: 24, names: ["4090"]}
- {name: RTX 4090 D, family: cuda, capability: 8.9, hbm_gib: 24, names: [4090D]}
- {name: GB10, family: cuda, capability: 12.1}  # shares the host's memory
