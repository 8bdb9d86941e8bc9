source: >-
  bf16 rate, memory and link: the datasheet, by way of stas00/ml-engineering and
  jax-ml/scaling-book. A node is one pod, of the size that Google gives. Assumed: the v5p's 50 Gb/s
  of network a chip, rings that use both directions of an axis, fp32 as six bf16 passes, latencies
  and tuning.
kind: tpu
memory: 32 GiB
memory_bandwidth: 1200 GB/s
flops: {bf16: 275 TFLOP/s, fp32: 46 TFLOP/s}
devices_per_node: 4096
link: {bandwidth: 45 GB/s, latency: 1 us}
network: {bandwidth: 204.8 Tb/s, latency: 10 us}
fabric: 90 GB/s
tuning: {launch_s: 0, kernel_s: 1 us, link_pair_loss: 0}
