"""Generation: requests are admitted against a paged KV cache, and batched through the stages."""
