"""Reads a chart's data back out of a matplotlib figure that has been drawn."""

import math
import re
from collections.abc import Iterable
from typing import Any

Chart = dict[str, Any]

# As in "Time (s)" or "Time [s]".
UNIT = re.compile(r"\s[(\[]([^()\[\]]+)[)\]]\s*$")


def chart_of(figure: Any) -> Chart | None:
    charts = [_of_axes(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    title = figure._suptitle and figure._suptitle.get_text()
    if len(charts) > 1:
        return {"type": "superchart", "title": title, "elements": charts}
    return charts[0] | {"title": charts[0]["title"] or title} if charts else None


def _of_axes(axes: Any) -> Chart:
    chart: Chart = {"type": "unknown", "title": axes.get_title() or None, "elements": []}
    if axes.name != "rectilinear":
        return chart
    for name, axis in ("x", axes.xaxis), ("y", axes.yaxis):
        label = axis.get_label_text()
        unit = UNIT.search(label)
        chart |= {f"{name}_label": label or None, f"{name}_unit": unit and unit[1]}
    # Bars and boxes have lines too, and a scatter often has its trend.
    for kind, read in (
        ("pie", _wedges),
        ("bar", _bars),
        ("box_and_whisker", _boxes),
        ("scatter", _dots),
        ("line", _lines),
    ):
        if elements := read(axes):
            ticks = _ticks(axes) if kind in ("scatter", "line") else {}
            return chart | ticks | {"type": kind, "elements": elements}
    return chart


def _wedges(axes: Any) -> list[Chart]:
    return [
        {"label": wedge.get_label(), "angle": abs(wedge.theta2 - wedge.theta1), "radius": wedge.r}
        for wedge in _named(axes.patches, "Wedge")
    ]


def _bars(axes: Any) -> list[Chart]:
    bars = []
    for number, group in enumerate(_named(axes.containers, "BarContainer")):
        is_upright = group.orientation != "horizontal"
        names = _Names(axes.xaxis if is_upright else axes.yaxis)
        for bar in group:
            x, y, width, height = bar.get_bbox().bounds
            place, value = (x + width / 2, height) if is_upright else (y + height / 2, width)
            series = _label(group, f"Group {number}")
            bars.append({"label": names.at(place), "group": series, "value": value})
    return bars


def _boxes(axes: Any) -> list[Chart]:
    """`boxplot` leaves only lines: for each box two whiskers, two caps, a median and outliers."""
    lines = [line.get_xydata() for line in axes.lines]
    starts = [
        (start, across)
        for start in range(len(lines) - 4)
        for across in (0, 1)
        if _is_box(lines[start : start + 5], across)
    ]
    boxes = []
    for number, (start, across) in enumerate(starts):
        low, high, _, _, median = (line[:, 1 - across] for line in lines[start : start + 5])
        end = starts[number + 1][0] if number + 1 < len(starts) else len(lines)
        # A mean may come before the outliers, and has a marker of its own.
        marks = [line for line in axes.lines[start + 5 : end] if line.get_linestyle() == "None"]
        boxes.append(
            {
                "label": _Names((axes.xaxis, axes.yaxis)[across]).at(lines[start][0, across]),
                "min": low[1],
                "first_quartile": low[0],
                "median": median[0],
                "third_quartile": high[0],
                "max": high[1],
                "outliers": marks[-1].get_xydata()[:, 1 - across] if marks else [],
            }
        )
    return boxes


def _is_box(lines: list[Any], across: int) -> bool:
    if any(len(line) != 2 for line in lines):
        return False
    low, high, low_cap, high_cap, median = lines
    along = 1 - across
    return (
        len({*low[:, across], *high[:, across]}) == 1
        and {*low_cap[:, along]} == {low[1, along]}
        and {*high_cap[:, along]} == {high[1, along]}
        and len({*median[:, along]}) == 1
    )


def _dots(axes: Any) -> list[Chart]:
    groups = _named(axes.collections, "PathCollection")
    return [
        _series(axes, _label(group, f"Group {number}"), group.get_offsets())
        for number, group in enumerate(groups)
    ]


def _lines(axes: Any) -> list[Chart]:
    # A rule such as `axhline` draws is not in the data's coordinates.
    lines = [line for line in axes.lines if line.get_transform() == axes.transData]
    return [
        _series(axes, _label(line, f"Line {number}"), line.get_xydata())
        for number, line in enumerate(lines)
    ]


def _series(axes: Any, label: str, points: Any) -> Chart:
    xs, ys = _values(axes.xaxis, points[:, 0]), _values(axes.yaxis, points[:, 1])
    return {"label": label, "points": list(zip(xs, ys))}


def _ticks(axes: Any) -> Chart:
    ticks: Chart = {}
    for name, axis in ("x", axes.xaxis), ("y", axes.yaxis):
        ticks[f"{name}_scale"] = _scale(axis)
        ticks[f"{name}_ticks"] = _values(axis, axis.get_ticklocs())
        ticks[f"{name}_tick_labels"] = _tick_labels(axis)
    return ticks


def _scale(axis: Any) -> str:
    converter = axis.get_converter() if hasattr(axis, "get_converter") else axis.converter
    kind = type(converter).__name__
    if "Date" in kind or "Period" in kind:
        return "datetime"
    return "categorical" if "Category" in kind else str(axis.get_scale())


def _values(axis: Any, numbers: Iterable[Any]) -> list[Any]:
    """What the numbers on an axis stand for."""
    scale = _scale(axis)
    if scale == "categorical":
        return list(map(_Names(axis).at, numbers))
    if scale != "datetime":
        return list(numbers)
    # pandas plots a regular series by the number of each period.
    if frequency := getattr(axis.axes, "freq", None):
        from pandas import Period

        return [Period(ordinal=int(it), freq=frequency).to_timestamp() for it in numbers]
    from matplotlib.dates import num2date

    return [None if math.isnan(it) else num2date(it).replace(tzinfo=None) for it in numbers]


class _Names:
    """What an axis calls each place: its nearest label, if labels were given, or its number."""

    def __init__(self, axis: Any) -> None:
        locator = type(axis.get_major_locator()).__name__
        is_named = locator in ("FixedLocator", "StrCategoryLocator")
        self._labels = dict(zip(axis.get_ticklocs(), _tick_labels(axis))) if is_named else {}
        self._axis = axis

    def at(self, place: float) -> str:
        if self._labels:
            if place not in self._labels:
                place = min(self._labels, key=lambda tick: abs(tick - place))
            return self._labels[place]
        if _scale(self._axis) == "datetime":
            return str(_values(self._axis, [place])[0].isoformat())
        return f"{place:g}"


def _tick_labels(axis: Any) -> list[str]:
    return [str(it) for it in axis.get_major_formatter().format_ticks(axis.get_ticklocs())]


def _label(artist: Any, fallback: str) -> str:
    label = artist.get_label()
    return fallback if not label or label.startswith("_") else str(label)


def _named(artists: Iterable[Any], kind: str) -> list[Any]:
    return [artist for artist in artists if type(artist).__name__ == kind]
