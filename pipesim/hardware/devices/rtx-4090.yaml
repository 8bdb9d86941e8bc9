source: >-
  Rates with fp32 accumulation, bandwidth and cache: public listings. Capacity: what PyTorch reports
  in public logs. Assumed: the multiprocessors, fp64 at 1/64 of fp32, four cards with no
  peer-to-peer path and so half of PCIe 4.0, the network and latencies.
memory: 23.6 GiB
memory_bandwidth: 1008 GB/s
cache: 72 MiB
flops:
  fp8: 330.3 TFLOP/s
  bf16: 165.2 TFLOP/s
  fp16: 165.2 TFLOP/s
  fp32: 82.6 TFLOP/s
  fp64: 1.3 TFLOP/s
power: 450 W
multiprocessors: 128
compute_capability: 8.9
workspace: 8320 KiB
devices_per_node: 4
link: {bandwidth: 16 GB/s, latency: 10 us}
network: {bandwidth: 100 Gb/s, latency: 10 us}
