"""The report as files, and as text for people."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from .report import REPORT_FILE, Report, Result

JUNIT_FILE = "junit.xml"
WIDTH = 80
# Colour codes, and what else XML 1.0 forbids or a terminal would obey.
UNPRINTABLE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
FIGURES_NOT_SHOWN = ("note", "counts")


def write_files(report: Report, out: Path) -> None:
    for name, text in ((JUNIT_FILE, junit(report)), (REPORT_FILE, json.dumps(report.to_json(), indent=2))):
        partial = out / f".{name}.partial"
        partial.write_text(text + "\n", encoding="utf-8")
        partial.replace(out / name)


def junit(report: Report) -> str:
    """A selected test that gave no verdict is an error: CI servers count a skipped one as green."""
    suite = ElementTree.Element("testsuite", name="trtllm-overlay smoke", timestamp=report.started)
    for name, result in report.tests.items():
        case = ElementTree.SubElement(suite, "testcase", classname="smoke", name=name, time=str(result.seconds))
        if result.outcome != "passed":
            kind = "failure" if result.outcome == "failed" else "error" if name in report.selected else "skipped"
            element = ElementTree.SubElement(case, kind, type=result.outcome, message=_clean(result.reason))
            element.text = _clean(result.log_tail)
        ElementTree.SubElement(case, "system-out").text = _clean("\n".join(_figures(result)))
    paths = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    suite.attrib.update({count: str(len(suite.findall(path))) for count, path in paths.items()})
    suites = ElementTree.Element("testsuites")
    suites.append(suite)
    ElementTree.indent(suites)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(suites, encoding="unicode")


def summary(report: Report) -> str:
    names = [gpu.name for gpu in report.gpus]
    gpus = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    lines = [
        f"tensorrt_llm {report.version} on {report.platform}",
        f"Build: {report.build_id or 'not an image built by trtllm-overlay'}",
        f"GPUs: {gpus} (driver {report.driver})" if gpus else "GPUs: none",
    ]
    for name, result in report.tests.items():
        lines += ["", f"{name}: {result.outcome.replace('-', ' ')}", _wrap(result.reason, 2), *_figures(result)]
        if result.log_tail:
            lines += ["  The log ends:", textwrap.indent(result.log_tail, "    | ")]
    return _clean("\n".join([*lines, "", _wrap(_verdict(report), 0)]))


def _verdict(report: Report) -> str:
    if report.selected_passed and report.passed:
        return "PASSED: every test that this build requires."
    if report.selected_passed:
        others = ", ".join(name for name in report.required if name not in report.selected)
        return f"The selected tests passed. The report does not cover the build, which also requires {others}."
    if not report.selected:
        return "NOT PASSED: the build has no fix that a smoke test covers."
    outcomes = ((name, report.tests[name].outcome.replace("-", " ")) for name in report.selected)
    return "NOT PASSED: " + ", ".join(f"{name} ({outcome})" for name, outcome in outcomes if outcome != "passed") + "."


def _figures(result: Result) -> Iterator[str]:
    for rows in result.figures.values():
        if isinstance(rows, list) and rows:
            yield ""
            yield from _table(rows)


def _table(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    cells = [dict(_cells(row)) for row in rows]
    columns = list(dict.fromkeys(column for row in cells for column in row))
    widths = [max(len(column), *(len(row.get(column, "")) for row in cells)) for column in columns]
    for row, source in zip([dict(zip(columns, columns, strict=True)), *cells], [{}, *rows], strict=True):
        line = "    " + "  ".join(
            row.get(column, "").ljust(width) for column, width in zip(columns, widths, strict=True)
        )
        if "note" in source:
            yield _wrap(source["note"], 6 + widths[0], first=line[: 4 + widths[0]] + "  ")
        else:
            yield line.rstrip()


def _cells(row: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """A nested figure is one column for each of its keys, and its name heads the first."""
    for name, value in row.items():
        if name in FIGURES_NOT_SHOWN:
            continue
        title = name.replace("_", " ")
        parts = value.items() if isinstance(value, dict) else [("", value)]
        for index, (key, part) in enumerate(parts):
            heading = title if not key else key if index else f"{title}: {key}"
            yield (
                heading,
                (f"{part:.2f}" if part == 0 or 0.01 <= part < 100 else f"{part:.3g}")
                if isinstance(part, float)
                else str(part),
            )


def _wrap(text: str, indent: int, first: str | None = None) -> str:
    margin = " " * indent
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=first or margin,
        subsequent_indent=margin,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _clean(text: str) -> str:
    return UNPRINTABLE.sub("", text)
