source: >-
  Rates, bandwidth, link and power: the datasheet, by way of NVIDIA/dgxc-benchmarking,
  ai-dynamo/aiconfigurator and stas00/ml-engineering. Capacity: nvidia-smi's, less the driver's
  share on a B200. Assumed: eight 800 Gb/s ports, fp4 at three times fp8, fp64, the B200's cache and
  multiprocessors, and latencies.
memory: 267.7 GiB
memory_bandwidth: 7700 GB/s
cache: 126 MiB
flops:
  fp4: 13500 TFLOP/s
  fp8: 4500 TFLOP/s
  bf16: 2250 TFLOP/s
  fp16: 2250 TFLOP/s
  fp32: 75 TFLOP/s
  fp64: 1.2 TFLOP/s
power: 1100 W
multiprocessors: 148
compute_capability: 10.3
workspace: 32 MiB
devices_per_node: 8
link: {bandwidth: 900 GB/s, latency: 4 us}
network: {bandwidth: 6400 Gb/s, latency: 10 us}
transformer_engine: true
