import json

import pytest

from overlay.smoke.report import ReportError, parse_report, shortfalls

REPORT = {
    "format": 1,
    "build_id": "sha256:0",
    "platform": "linux/amd64",
    "passed": True,
    "required": ["a"],
    "tests": {"a": {"outcome": "passed", "reason": ""}, "b": {"outcome": "not-run", "reason": "skipped"}},
}


def test_only_required_tests_count():
    assert shortfalls(parse_report(json.dumps(REPORT))) == []


@pytest.mark.parametrize("change", [{"required": ["a", "b"]}, {"required": []}, {"passed": False}])
def test_the_flag_and_the_outcomes_must_both_say_passed(change):
    assert len(shortfalls(parse_report(json.dumps(REPORT | change)))) == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"\xff<html>", "not JSON"),
        ("[]", "not a smoke report"),
        (json.dumps(REPORT | {"format": 2}), "format 2"),
        (json.dumps(REPORT | {"passed": "false"}), "'passed' is missing or malformed"),
        (json.dumps(REPORT | {"required": ["c"]}), "no result for it"),
        (json.dumps(REPORT | {"tests": {"a": {"outcome": "ok"}}}), "no known outcome"),
    ],
)
def test_anything_else_is_refused(text, words):
    with pytest.raises(ReportError, match=words):
        parse_report(text)
