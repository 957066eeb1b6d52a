"""Plain tables and sizes for the terminal."""

from collections.abc import Sequence

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def table(rows: Sequence[Sequence[object]]) -> str:
    """Lay out rows of equal length in left-aligned columns."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def readable(size: float) -> str:
    """Write a number of bytes as, for example, "1.50 GiB"."""
    power = 0
    while power < len(_UNITS) - 1 and size >= 1024 ** (power + 1):
        power += 1
    if power == 0:
        return f"{size:.0f} B"
    return f"{size / 1024**power:.2f} {_UNITS[power]}"
