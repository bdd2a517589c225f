"""Plans, their steps, and the pool that runs them. interface.pxd is the way in from Cython."""

lazy from moe_cpu.engine.pool import ExpertPool, default_pool

__all__ = ["ExpertPool", "default_pool"]
