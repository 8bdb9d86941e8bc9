source: >-
  The h100-sxm's figures, with the datasheet's memory bandwidth, by way of stas00/ml-engineering.
  Capacity: what PyTorch reports in public logs.
memory: 139.7 GiB
memory_bandwidth: 4800 GB/s
cache: 50 MiB
flops: {fp8: 1979 TFLOP/s, bf16: 989 TFLOP/s, fp16: 989 TFLOP/s, fp32: 67 TFLOP/s, fp64: 67 TFLOP/s}
power: 700 W
multiprocessors: 132
compute_capability: 9.0
workspace: 32 MiB
devices_per_node: 8
link: {bandwidth: 450 GB/s, latency: 4 us}
network: {bandwidth: 3200 Gb/s, latency: 10 us}
transformer_engine: true
same_chip: h100-sxm
# The H100's arithmetic, stated as traffic at this bandwidth.
tuning: {strided_bytes: 10.9, optimizer_bytes: 6.6}
