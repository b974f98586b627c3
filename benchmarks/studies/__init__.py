"""Long statistical studies with assertions. Run them with `scripts/test benchmarks/studies`.

They import models and assertions from `tests/`, which has a quick test of each code path.
"""
