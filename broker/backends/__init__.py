"""The implementations of `Log`: Apache Kafka, and one SQLite file."""
