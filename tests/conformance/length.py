"""Whether this is the quick run or the long one."""

from hypothesis import settings

LONG_EXAMPLES = 5000


def is_long_run():
    return settings.default.max_examples >= LONG_EXAMPLES
