"""The table of results, for the page and for the terminal."""

from typing import Any

from tabulate import tabulate

# A terminal has no room for these.
_PAGE_ONLY = ("ms/sample", "Precision", "Recall", "SWD")


def distance_name(results: dict[str, Any]) -> str:
    return "FID" if "fid" in results["rows"][0]["metrics"] else "FD"


def header(results: dict[str, Any]) -> list[str]:
    fd = distance_name(results)
    metrics = [fd, "KID", "Precision", "Recall", "SWD", "Copies"]
    return ["Sampler", "NFE", "Cost", "ms/sample", *metrics, "Best plain", f"Its {fd}", "Change"]


def headline(results: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the corrected rows, the sampler that they correct, and their plain rivals."""
    rows = results["rows"]
    plain = [row for row in rows if row["corrector"] is None]
    best = min(plain, key=lambda row: row["metrics"]["fd"])
    shown = {plain[0]["name"], best["name"], results["chosen"], *(row["baseline"] for row in rows)}
    chosen = (row for row in rows if row["corrector"] or row["name"] in shown)
    return sorted(chosen, key=lambda row: (row["corrector"] or "", row["cost"]))


def cells(results: dict[str, Any], rows: list[dict[str, Any]]) -> list[list[str]]:
    """Returns a line for real data, then one for each of `rows`, under the header."""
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
    columns = zip(header(results), *cells(results, headline(results)), strict=True)
    shown = {name: column for name, *column in columns if name not in _PAGE_ONLY}
    table = tabulate(shown, "keys", "github", disable_numparse=True)
    return "\n".join([table, "", f"Features: {results['protocol']['features']}.", *notes(results)])


def _metrics(row: dict[str, Any]) -> list[str]:
    m = row["metrics"]
    kid = f"{m['kid']:.3g} ± {m['kid_se']:.2g}"
    shares = [f"{m['precision']:.2f}", f"{m['recall']:.2f}"]
    return [_figure(m["fd"]), kid, *shares, _figure(m["swd"]), f"{m['copies']:.1%}"]


def _figure(value: float) -> str:
    return f"{value:#.4g}".rstrip(".")
