source: >-
  The server edition. Rates, bandwidth and power: ai-dynamo/aiconfigurator; other listings give 1597
  GB/s. Capacity: nvidia-smi's, less the driver's share. Assumed: cache, multiprocessors, fp32,
  fp64, eight cards on PCIe 5.0 with a 400 Gb/s port each, and latencies.
memory: 95 GiB
memory_bandwidth: 1792 GB/s
cache: 128 MiB
flops:
  fp4: 1871 TFLOP/s
  fp8: 936 TFLOP/s
  bf16: 468 TFLOP/s
  fp16: 468 TFLOP/s
  fp32: 117 TFLOP/s
  fp64: 1.8 TFLOP/s
power: 600 W
multiprocessors: 188
compute_capability: 12.0
workspace: 8320 KiB
devices_per_node: 8
link: {bandwidth: 64 GB/s, latency: 5 us}
network: {bandwidth: 3200 Gb/s, latency: 10 us}
transformer_engine: true
