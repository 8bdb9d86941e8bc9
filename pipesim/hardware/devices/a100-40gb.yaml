source: >-
  The a100-80gb's figures, with the memory bandwidth in public listings of the 40 GB card. Capacity:
  what PyTorch reports in public logs.
memory: 39.5 GiB
memory_bandwidth: 1555 GB/s
cache: 40 MiB
flops: {bf16: 312 TFLOP/s, fp16: 312 TFLOP/s, fp32: 19.5 TFLOP/s, fp64: 19.5 TFLOP/s}
power: 400 W
multiprocessors: 108
compute_capability: 8.0
workspace: 8320 KiB
devices_per_node: 8
link: {bandwidth: 300 GB/s, latency: 6 us}
network: {bandwidth: 1600 Gb/s, latency: 10 us}
same_chip: a100-80gb
