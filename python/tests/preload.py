"""What the ranks would otherwise each take seconds to import."""

import contextlib

import shardopt._shard  # noqa: F401

with contextlib.suppress(ImportError):
    import diffusers.models.unets  # noqa: F401
    import peft  # noqa: F401
    import transformers.trainer  # noqa: F401
