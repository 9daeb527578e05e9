"""Defaults, limits and formatting of the options. `--help` imports this module, so it has no imports."""

DEFAULT_ITEMS_PER_IMAGE = (2, 4)
DEFAULT_SCALE = (0.1, 0.4)
DEFAULT_MIN_VISIBLE = 0.4
DEFAULT_MAX_ZOOM = 1.5
DEFAULT_BLEND = "varied"
DEFAULT_MIN_CONFIDENCE = 0.5

MAX_IMAGE_COUNT = 1_000_000
MAX_ITEMS_PER_IMAGE = 500
MAX_SIZE = 10_000


def format_value(value: object) -> str:
    """Format an option's `value` for a message or as a command-line default."""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return "unset" if value is None else str(value)


def format_option(name: str, value: object) -> str:
    """Format an option for a message. The command line translates this form to a flag."""
    return f"`{name}={format_value(value)}`"
