"""GGUF files: headers, shards and writing."""
