"""What users call: experts, routers, whole layers and matmul."""
