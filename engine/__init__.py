"""Continuous batching. Knows nothing of Kafka or HTTP; needs only torch and transformers."""
