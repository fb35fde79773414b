"""Tools for working on Fairlane: a local Kafka, benchmark peers. Not installed."""
