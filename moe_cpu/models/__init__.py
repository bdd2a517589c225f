"""From a GGUF file's tensors and keys to layers."""
