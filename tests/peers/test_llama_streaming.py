"""Inside llama.cpp, experts over the memory limit are streamed, and no logit changes."""

import os

import numpy as np
import pytest

pytest.importorskip("llama_cpp")

import moe_cpu
from tests.peers import llama_models
from tests.support import linux_only, script

pytestmark = linux_only
SETUP = """
        import pytest
        from pathlib import Path
        from moe_cpu.bench.llama import Context
        from moe_cpu.integrations.llama_cpp import register
        assert register()
        def logits(context):
            steps = [range(40), [3], [5], [7, 8], [1]]
            return np.array([context.step(list(step)).copy() for step in steps])
        def run(path, memory):
            os.environ["MOE_CPU_MEMORY"] = memory
            with Context(Path(path), 2, 256) as context:
                return logits(context)
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two whole files, and shards that are links to nameless blobs."""
    folder = tmp_path_factory.mktemp("models")
    paths = [llama_models.write_model(folder / f"{a}.gguf", a) for a in ("qwen3moe", "gpt-oss")]
    with moe_cpu.load(paths[0]) as model:
        names = list(model.tensors)
        groups = [{name: model.tensors[name] for name in names[first::2]} for first in (0, 1)]
        shards = [folder / f"model-0000{number}-of-00002.gguf" for number in (1, 2)]
        for number, (shard, tensors) in enumerate(zip(shards, groups, strict=True)):
            split = {
                "split.no": np.uint16(number),
                "split.count": np.uint16(2),
                "split.tensors.count": np.int32(len(names)),
            }
            keys = {} if number else llama_models.model_keys("qwen3moe")
            moe_cpu.write_gguf(shard, "qwen3moe", keys | split, tensors)
            shard.rename(folder / f"blob{number}")
            shard.symlink_to(f"blob{number}")
        expert_bytes = sum(layer.experts.nbytes for layer in model.layers.values())
    return str(expert_bytes // 2), *paths, shards[0]


@pytest.mark.parametrize("fuse", "01")
def test_streamed_experts_give_the_same_logits_in_one_model_after_another(models, fuse):
    process = script(
        SETUP
        + """
        expected = {path: run(path, "") for path in sys.argv[2:]}
        threads = len(os.listdir("/proc/self/task"))
        for path in sys.argv[2:]:
            assert same_bits(run(path, sys.argv[1]), expected[path])
        assert len(os.listdir("/proc/self/task")) == threads
    """,
        *models,
        env=os.environ | {"MOE_CPU_FUSE": fuse},
    )
    assert process.stderr.count("moe_cpu: streaming") == 3


def test_a_read_error_fails_the_batch_and_says_why(models):
    process = script(
        SETUP
        + """
        import fcntl
        os.environ["MOE_CPU_MEMORY"] = sys.argv[1]
        with Context(Path(sys.argv[2]), 2, 256) as context:
            context.step([1])
            for name in os.listdir("/proc/self/fd"):
                if os.path.realpath(f"/proc/self/fd/{name}") == sys.argv[2]:
                    if fcntl.fcntl(int(name), fcntl.F_GETFL) & os.O_DIRECT:
                        os.dup2(os.open(os.path.dirname(sys.argv[2]), os.O_RDONLY), int(name))
            with pytest.raises(ValueError, match="could not decode"):
                logits(context)
    """,
        *models,
    )
    assert "qwen3moe.gguf: an expert could not be read" in process.stderr
