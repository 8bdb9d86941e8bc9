name: profiled_costs
description: A schedule timed from profiled stage times alone. Qi et al. (2024) give a bubble of 
  24.31%.
model:
  costs: {forward: 0.018522, input_grad: 0.018085999999999998, weight_grad: 0.009337, transfer: 
      0.000601}
batch: {micro_batch_size: 1, batches_per_step: 24}
parallel: {pipeline: 8, tensor: 1, data: 1, sequence: false, zero: 0}
pipeline: {schedule: 1f1b, chunks: 1}
training: {optimizer: adamw, recompute: none, master_weights: true}
runtime: {framework: megatron, loss_scaling: mean-of-means, overlap: false}
