"""The log: append, and read from an offset. On Kafka, or embedded in one SQLite file."""
