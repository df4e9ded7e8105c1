"""Range checks for the fields of config dataclasses."""

from raytrain.errors import require


def require_positive(section: object, prefix: str, *names: str) -> None:
    """Each named field must be above 0, or unset."""
    for name in names:
        value = getattr(section, name)
        require(value is None or value > 0, f"{prefix}.{name} must be above 0, got {value}")


def require_not_negative(section: object, prefix: str, *names: str) -> None:
    for name in names:
        value = getattr(section, name)
        require(value is None or value >= 0, f"{prefix}.{name} must be 0 or more, got {value}")
