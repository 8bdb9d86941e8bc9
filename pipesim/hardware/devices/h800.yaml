source: >-
  An H100 with less NVLink and fp64. Rates and link, at second hand: alibaba/InferSim and
  deepseek-ai/DeepEP. Capacity and multiprocessors: deepseek-ai/profile-data. Assumed: the H100's
  bandwidth, cache and power, eight 400 Gb/s ports, and latencies.
memory: 84943110144
memory_bandwidth: 3350 GB/s
cache: 50 MiB
flops:
  fp8: 1979 TFLOP/s
  bf16: 989 TFLOP/s
  fp16: 989 TFLOP/s
  fp32: 67 TFLOP/s
  fp64: 1 TFLOP/s
power: 700 W
multiprocessors: 132
compute_capability: 9.0
workspace: 32 MiB
devices_per_node: 8
link: {bandwidth: 200 GB/s, latency: 4 us}
network: {bandwidth: 3200 Gb/s, latency: 10 us}
transformer_engine: true
same_chip: h100-sxm
