"""The table of results, for the page and for the terminal."""

from typing import Any

from tabulate import tabulate

HEADER = ("Sampler", "NFE", "Cost", "ms/sample", "FD", "SWD", "Best plain", "Its FD", "FD change")


def headline(results: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the corrected rows, the sampler that they correct, and their plain rivals."""
    rows = results["rows"]
    plain = [row for row in rows if row["corrector"] is None]
    best = min(plain, key=lambda row: row["metrics"]["fd"])
    shown = {plain[0]["name"], best["name"], results["chosen"], *(row["baseline"] for row in rows)}
    chosen = (row for row in rows if row["corrector"] or row["name"] in shown)
    return sorted(chosen, key=lambda row: (row["corrector"] or "", row["cost"]))


def cells(results: dict[str, Any], rows: list[dict[str, Any]]) -> list[list[str]]:
    """Returns a line for real data, then one for each of `rows`, under `HEADER`."""
    fds = {row["name"]: row["metrics"]["fd"] for row in results["rows"]}
    real = results["real"]
    lines = [[f"real data ({real['count']:,})", "", "", "", *_metrics(real), "", "", ""]]
    for row in rows:
        work = [str(row["nfe"]), f"{row['cost']:.2f}", f"{1e3 * row['seconds']:.3g}"]
        rival, comparison = row["baseline"], ["", "", ""]
        if rival and fds[rival]:
            comparison = [rival, _figure(fds[rival]), f"{fds[row['name']] / fds[rival] - 1:+.1%}"]
        lines.append([row["name"], *work, *_metrics(row), *comparison])
    return lines


def notes(results: dict[str, Any]) -> list[str]:
    unhelpful = results["tuning"]["unhelpful"] if results["tuning"] else []
    return [
        *(f"Tuning found no {name} correction that helps, so it has no row." for name in unhelpful),
        *(f"{name} diverged, so it has no row." for name in results["diverged"]),
        f"generate uses {results['chosen']}.",
    ]


def as_text(results: dict[str, Any]) -> str:
    table = tabulate(cells(results, headline(results)), HEADER, "github", disable_numparse=True)
    return "\n".join([table, "", *notes(results)])


def _metrics(row: dict[str, Any]) -> list[str]:
    return [_figure(row["metrics"][name]) for name in ("fd", "swd")]


def _figure(value: float) -> str:
    return f"{value:#.4g}".rstrip(".")
