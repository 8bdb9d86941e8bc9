#!/bin/bash
deepspeed --num_nodes 1 --num_gpus 8 pretrain_gpt.py \
    --num-layers 8 --hidden-size 256 --num-attention-heads 4 --vocab-size 1024 \
    --seq-length 64 --max-position-embeddings 64 \
    --pipeline-model-parallel-size 2 --micro-batch-size 2 \
    --deepspeed --deepspeed_config ds_config.json
