"""The plot of `headrace optimize`: the objective's metric over time, with a dot for each attempt."""

from typing import Any

from headrace.feedback import units
from headrace.feedback.page.svg import GREEN, LIGHT_GRAY, Dot, Plot, label_axis


def trajectory_plot(attempts: list[dict[str, Any]]) -> Plot | None:
    """Return None if no attempt got as far as being timed."""
    best_column = next(column for column in attempts[0] if column.startswith("best_"))
    column = best_column.removeprefix("best_")
    timed = [row for row in attempts if row[column]]
    if not timed:
        return None
    caption = (
        "The line is the best state: the first measurement, times each accepted ratio since. "
        "A dot at zero was rejected before it was timed."
    )
    plot = Plot("Trajectory", caption)
    plot.legend = {"accepted": GREEN, "rejected": LIGHT_GRAY}

    # The table has no row for the initial state, so its value is worked back from the first timed attempt's gain.
    initial_value = timed[0][column] / timed[0]["gain"] ** units.direction(column)
    times = [0.0]
    best_values = [initial_value]
    dots = []
    for row in attempts:
        times.append(row["seconds"])
        best_values.append(row[best_column] or best_values[-1])
        dot = Dot(
            x=row["seconds"],
            y=row[column] or 0,
            series="accepted" if row["accepted"] else "rejected",
            tooltip=f"{row['attempt']}. {row['hypothesis']}: {row['reason']}",
        )
        dots.append(dot)
        plot.axes.annotate(str(row["attempt"]), (dot.x, dot.y), xytext=(0, 9), textcoords="offset points", ha="center")
    plot.axes.step(times, best_values, where="post")
    plot.add_dots(dots)

    plot.axes.set_xlim(0, 1.03 * times[-1] or 1)
    plot.axes.set_ylim(0, 1.15 * max(initial_value, *(dot.y for dot in dots)))
    label_axis(plot.axes.xaxis, "time", units.seconds)
    label_axis(plot.axes.yaxis, units.heading(column), units.number)
    return plot
