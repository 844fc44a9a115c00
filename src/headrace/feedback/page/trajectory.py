"""The plot of a run of `optimize`."""

from typing import Any

from headrace.feedback import units
from headrace.feedback.page.figure import COLOURS, Axis, Figure


def trajectory(rows: list[dict[str, Any]]) -> Figure | None:
    best = next(column for column in rows[0] if column.startswith("best_"))
    own = best.removeprefix("best_")
    if not (measured := [row for row in rows if row[own]]):
        return None
    first = measured[0]
    level = first[own] / first["gain"] ** units.direction(own)
    across = Axis("time", 0, rows[-1]["seconds"] * 1.03, units.seconds)
    up = Axis(units.heading(own), 0, max(level, *(row[own] for row in measured)) * 1.15, units.number)
    caption = (
        "The line is the best state: the first measurement, times each accepted ratio since. "
        "A dot on the floor was rejected before it was timed."
    )
    figure = Figure("Trajectory", caption, across, up, legend={"accepted": COLOURS[2], "rejected": COLOURS[10]})
    points = [(0.0, level)]
    for row in rows:
        points += [(row["seconds"], points[-1][1]), (row["seconds"], row[best] or points[-1][1])]
    figure.line(*points)
    for row in rows:
        tip = f"{row['attempt']}. {row['hypothesis']}: {row['reason']}"
        figure.dot(row["seconds"], row[own] or 0, 5, "accepted" if row["accepted"] else "rejected", tip)
        figure.text(row["seconds"], row[own] or 0, str(row["attempt"]), "middle", dy=-9)
    return figure
