"""The adapter behind `moegraph.enable`: transformers' `generate` on replayed graphs."""

import transformers

# The adapter relies on private parts of `generate`, and on the layout of each model's modules.
_OLDEST_VERSION = (5, 17)

_version = tuple(int(part) for part in transformers.__version__.split(".")[:2])
if _version < _OLDEST_VERSION or _version[0] != _OLDEST_VERSION[0]:
    raise ImportError(
        f"moegraph.enable: transformers is {transformers.__version__}; "
        f"accepted is {_OLDEST_VERSION[0]}.{_OLDEST_VERSION[1]} or a later {_OLDEST_VERSION[0]}.x"
    )
