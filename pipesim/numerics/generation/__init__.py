"""Generation with real tensors: the scheduler's batches, on devices that each keep a KV cache."""
