"""The embedded inference engine: token ids in, sampled token ids out.

`Engine` (worker.py) queues requests for one worker thread. There `EngineCore` (core.py) repeats a step in
which `Scheduler` picks the tokens to compute, `ModelRunner` runs the model on them, `SampledTokens`
samples, and `TokenDelivery` hands the tokens out. `CacheManager` keeps account of their pages and states.
"""

from art_hipfire.engine.memory import EngineSettings
from art_hipfire.engine.worker import Engine, release_cached_memory

__all__ = ["Engine", "EngineSettings", "release_cached_memory"]
