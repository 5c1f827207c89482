"""The layout of a figure's panels."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

COLUMNS = 3  # of panels
PANEL = 3.6, 2.9  # inches


def panels(
    count: int, columns: int = COLUMNS, size: tuple[float, float] = PANEL
) -> tuple[Figure, list[Axes]]:
    """Placed by hand, since matplotlib's own layouts would take longer than all the drawing."""
    columns = min(count, columns)
    rows = -(-count // columns)
    width, height = size
    figure = Figure((columns * width, rows * height))
    left = 0.83 / width
    boxes = [((k % columns + left) / columns, (rows - k // columns - 0.83) / rows) for k in range(count)]
    return figure, [figure.add_axes((*corner, (0.96 - left) / columns, 0.72 / rows)) for corner in boxes]


def logarithmic(axes: Axes, which: str) -> None:
    for name in which:
        axes.set(**{f"{name}scale": "log"})
        axis = getattr(axes, f"{name}axis")
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())
