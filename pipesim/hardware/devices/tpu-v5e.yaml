source: >-
  bf16 rate, memory and link: the datasheet, by way of stas00/ml-engineering and
  jax-ml/scaling-book. A node is one pod of 256, with the network that Google Cloud gives for it.
  Assumed: rings that use both directions of an axis, fp32 as six bf16 passes, latencies and tuning.
kind: tpu
memory: 16 GiB
memory_bandwidth: 820 GB/s
flops: {bf16: 197 TFLOP/s, fp32: 33 TFLOP/s}
devices_per_node: 256
link: {bandwidth: 45 GB/s, latency: 1 us}
network: {bandwidth: 6.4 Tb/s, latency: 10 us}
fabric: 90 GB/s
tuning: {launch_s: 0, kernel_s: 1 us, link_pair_loss: 0}
