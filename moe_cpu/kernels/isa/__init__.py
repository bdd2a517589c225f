"""One kernel module per instruction set. Import one only on a CPU that has its ISA."""
