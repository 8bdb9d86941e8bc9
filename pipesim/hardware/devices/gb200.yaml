source: >-
  Rates, bandwidth, link and power: the datasheet, by way of NVIDIA/dgxc-benchmarking,
  ai-dynamo/aiconfigurator and stas00/ml-engineering. Capacity: nvidia-smi's, less the driver's
  share on a B200. A node is one NVL72 rack, with a 400 Gb/s port for each GPU. Assumed: fp4 at
  twice fp8, the B200's cache, 152 multiprocessors, and latencies.
memory: 184.2 GiB
memory_bandwidth: 8000 GB/s
cache: 126 MiB
flops:
  fp4: 10000 TFLOP/s
  fp8: 5000 TFLOP/s
  bf16: 2500 TFLOP/s
  fp16: 2500 TFLOP/s
  fp32: 80 TFLOP/s
  fp64: 40 TFLOP/s
power: 1200 W
multiprocessors: 152
compute_capability: 10.0
workspace: 32 MiB
devices_per_node: 72
link: {bandwidth: 900 GB/s, latency: 4 us}
network: {bandwidth: 28800 Gb/s, latency: 10 us}
transformer_engine: true
