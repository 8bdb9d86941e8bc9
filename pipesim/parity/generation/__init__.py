"""Parity for a serving scenario: a pipeline with KV caches against one device that keeps none."""
