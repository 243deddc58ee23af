"""Tables for a terminal or a pipe."""

import sys
from collections.abc import Sequence

UNLIMITED_WIDTH = 1_000_000


def table(rows: Sequence[Sequence[str]], sides: str) -> str:
    """The rows in aligned columns. `sides` has < or > for each column, to align it left or right.

    Cells are plain text, never markup. On a terminal long cells wrap to fit it. In a pipe each row
    is one line, so that grep finds it whole.
    """
    # Imported here, so that a module can offer a table without slowing --help.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, show_header=False, pad_edge=False)
    for side in sides:
        grid.add_column(justify="right" if side == ">" else "left", overflow="fold")
    for row in rows:
        grid.add_row(*map(Text, row))
    console = Console(width=None if sys.stdout.isatty() else UNLIMITED_WIDTH, color_system=None)
    with console.capture() as captured:
        console.print(grid)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
