"""The table of results, for the page and for the terminal."""

from typing import Any

from tabulate import tabulate

# A terminal has no room for these.
_PAGE_ONLY = ("ms/sample", "Precision", "SWD")
_FIRST = (
    "Setting",
    "Sampler",
    "C2ST",
    "Valid rows",
    "Cost",
    "FD",
    "FID",
    "Change",
    "Best plain",
    "Its FD",
    "Its FID",
)


def is_sliced(results: dict[str, Any]) -> bool:
    return results["config"]["method"] == "swf"


def distance_name(results: dict[str, Any]) -> str:
    return "FID" if "fid" in results["rows"][0]["metrics"] else "FD"


def headline(results: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the chosen row, then the corrected rows, their base and their baselines."""
    rows = results["rows"]
    if is_sliced(results):
        return rows
    plain = [row for row in rows if row["corrector"] is None]
    best = min(plain, key=lambda row: row["metrics"]["fd"])
    chosen = results["chosen"]
    names = {plain[0]["name"], best["name"], chosen, *(row["baseline"] for row in rows)}
    shown = (row for row in rows if row["corrector"] or row["name"] in names)
    return sorted(shown, key=lambda r: (r["name"] != chosen, r["corrector"] or "", r["cost"]))


def columns(results: dict[str, Any], rows: list[dict[str, Any]]) -> dict[str, list[str]]:
    """Returns each column that has any cells: one for real data, then one for each of `rows`."""
    return _as_columns(_lines(results, rows))


def study_rows(point: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns a study's corrected rows, or where it has no correctors its plain ones."""
    plain = point["rows"] if len(point["networks"]) == 1 else point["rows"][:1]
    return [row for row in point["rows"] if row["corrector"]] or plain


def study_columns(results: dict[str, Any], study: dict[str, Any]) -> dict[str, list[str]]:
    lines, shown = [], []
    for label, point in study["points"].items():
        real, *others = _lines(results | point, study_rows(point))
        setting = {"Setting": label} if len(study["points"]) > 1 else {}
        lines += [setting | line for line in [real] * (real not in shown) + others]
        shown.append(real)
    return _as_columns(lines)


def _as_columns(lines: list[dict[str, str]]) -> dict[str, list[str]]:
    names = dict.fromkeys(name for line in (max(lines, key=len), *lines) for name in line)
    # The comparison comes first, so that a narrow screen shows it.
    ordered = [name for name in dict.fromkeys([*_FIRST, *names]) if name in names]
    return {name: [line.get(name, "") for line in lines] for name in ordered}


def _lines(results: dict[str, Any], rows: list[dict[str, Any]]) -> list[dict[str, str]]:
    fd, real = distance_name(results), results["real"]
    fds = {row["name"]: row["metrics"]["fd"] for row in results["rows"]}
    lines = []
    for row in rows:
        line = {"Sampler": row["name"]}
        if is_sliced(results):
            line["Directions"] = f"{row['directions']:,}"
        else:
            line |= {"NFE": str(row["nfe"]), "Cost": f"{row['cost']:.2f}"}
        line |= {"ms/sample": f"{1e3 * row['seconds']:.3g}"} | _metrics(row["metrics"], fd)
        if (baseline := row["baseline"]) and fds[baseline]:
            change = f"{fds[row['name']] / fds[baseline] - 1:+.1%}"
            line |= {"Best plain": baseline, f"Its {fd}": _figure(fds[baseline]), "Change": change}
        lines.append(line)
    lines.insert(0, {"Sampler": f"real data ({real['count']:,})"} | _metrics(real["metrics"], fd))
    if fd == "FID" and "fid" not in real["metrics"]:
        lines[0][fd] += " (too few for FID)"
    return lines


def lead(results: dict[str, Any]) -> str:
    """Names the sampler that `generate` uses, and sets it beside its baseline and real data."""
    rows, fd = {row["name"]: row for row in results["rows"]}, distance_name(results)
    row, real = rows[results["chosen"]], results["real"]["metrics"]["fd"]
    others = f"real data has {_figure(real)}"
    if name := row["baseline"]:
        plain = _figure(rows[name]["metrics"]["fd"])
        others = f"the best plain sampler, {name}, has {plain}, and {others}"
    cost = "" if is_sliced(results) else f" at a cost of {row['cost']:.3g} NFE"
    score = _figure(row["metrics"]["fd"])
    text = f"generate uses {row['name']}. Its {fd} is {score}{cost}; {others}."
    if (c2st := row["metrics"].get("c2st")) is None:
        return text
    return f"{text} A classifier tells its samples from real rows in {c2st:.0%}; chance is 50%."


def notes(results: dict[str, Any]) -> list[str]:
    unhelpful = results["tuning"]["unhelpful"] if results["tuning"] else []
    warning = results.get("diagnosis", {}).get("warning")
    return [
        *([warning] if warning else []),
        *(results[key]["summary"] for key in ("improve", "check") if key in results),
        *(f"Tuning found no {name} correction that helps, so it has no row." for name in unhelpful),
        *(f"{name} diverged, so it has no row." for name in results["diverged"]),
    ]


def as_text(results: dict[str, Any]) -> str:
    def text(columns: dict[str, list[str]]) -> str:
        shown = {name: cells for name, cells in columns.items() if name not in _PAGE_ONLY}
        return tabulate(shown, "keys", "github", disable_numparse=True)

    studies = results.get("studies", {}).values()
    parts = [f"{study['title']}\n\n{text(study_columns(results, study))}\n" for study in studies]
    parts += [lead(results), "", text(columns(results, headline(results))), ""]
    return "\n".join([*parts, f"Features: {results['protocol']['features']}.", *notes(results)])


def _metrics(metrics: dict[str, float], fd: str) -> dict[str, str]:
    optional = {"c2st": "C2ST", "valid": "Valid rows", "class_accuracy": "Asked class"}
    return {
        fd: _figure(metrics["fd"]),
        "KID": f"{metrics['kid']:.3g} ± {metrics['kid_se']:.2g}",
        "Precision": f"{metrics['precision']:.2f}",
        "Recall": f"{metrics['recall']:.2f}",
        "SWD": _figure(metrics["swd"]),
        "Copies": f"{metrics['copies']:.1%}",
    } | {name: f"{metrics[key]:.1%}" for key, name in optional.items() if key in metrics}


def _figure(value: float) -> str:
    return f"{value:#.4g}".rstrip(".")
