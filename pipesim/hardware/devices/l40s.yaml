source: >-
  16-bit and fp32 rates: the datasheet, by way of stas00/ml-engineering. Bandwidth, multiprocessors
  and cache: public listings, which give 48 or 96 MB of cache. fp64: the L40's. Capacity: what
  PyTorch reports in public logs. Assumed: eight cards on PCIe 4.0, the network and latencies.
memory: 44.4 GiB
memory_bandwidth: 864 GB/s
cache: 96 MiB
flops:
  fp8: 733 TFLOP/s
  bf16: 362 TFLOP/s
  fp16: 362 TFLOP/s
  fp32: 91.6 TFLOP/s
  fp64: 1.4 TFLOP/s
power: 350 W
multiprocessors: 142
compute_capability: 8.9
workspace: 8320 KiB
devices_per_node: 8
link: {bandwidth: 31.5 GB/s, latency: 5 us}
network: {bandwidth: 400 Gb/s, latency: 10 us}
transformer_engine: true
