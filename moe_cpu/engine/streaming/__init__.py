"""Which experts are in RAM, and reading the others. docs/streaming.md describes the design."""
