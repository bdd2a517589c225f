"""Expert parallelism: torchrun --standalone --nproc-per-node=2 examples/two_ranks.py [MODEL]"""

import sys

import numpy as np
import torch.distributed as dist

import moe_cpu
from moe_cpu.integrations.distributed import ExpertParallel
from moe_cpu.synthetic import demo_model

dist.init_process_group("gloo")
with moe_cpu.load(sys.argv[1]) if len(sys.argv) > 1 else demo_model() as model:
    layer = next(iter(model.layers.values()))
    parallel = ExpertParallel(layer)
    x = np.random.default_rng(0).standard_normal((16, layer.hidden), np.float32)  # on every rank
    matches = np.allclose(parallel(x), layer(x), atol=1e-5)
    print(f"rank {dist.get_rank()} owns {parallel.owned}; matches one process: {matches}")
dist.destroy_process_group()
