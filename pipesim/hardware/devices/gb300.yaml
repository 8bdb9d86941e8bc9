source: >-
  Rates, bandwidth, link and power: the datasheet, by way of NVIDIA/dgxc-benchmarking,
  ai-dynamo/aiconfigurator and stas00/ml-engineering. Capacity: nvidia-smi's, less the driver's
  share on a B200. A node is one NVL72 rack, with an 800 Gb/s port for each GPU. Assumed: fp4 at
  three times fp8, fp64, the B200's cache, 152 multiprocessors, and latencies.
memory: 276.6 GiB
memory_bandwidth: 8000 GB/s
cache: 126 MiB
flops:
  fp4: 15000 TFLOP/s
  fp8: 5000 TFLOP/s
  bf16: 2500 TFLOP/s
  fp16: 2500 TFLOP/s
  fp32: 80 TFLOP/s
  fp64: 1.3 TFLOP/s
power: 1400 W
multiprocessors: 152
compute_capability: 10.3
workspace: 32 MiB
devices_per_node: 72
link: {bandwidth: 900 GB/s, latency: 4 us}
network: {bandwidth: 57600 Gb/s, latency: 10 us}
transformer_engine: true
