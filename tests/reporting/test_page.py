import html
import re
from dataclasses import replace

import matplotlib
import pytest

from chainlift.causal.findings import Finding
from chainlift.reporting.formatting import format_estimate
from chainlift.results.plan_summary import format_constraints


def extract_text(markup):
    return " ".join(html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", markup, flags=re.DOTALL)).split())


def extract_section(page, start, end):
    return extract_text(page.partition(start)[2].partition(end)[0])


def test_the_answer_comes_first_and_matches_the_terminal(results, pages):
    run, plan = results["full_run"], results["full_run"].plan
    header = extract_section(pages["full_run"], "<header>", "</header>")
    assert extract_section(pages["full_run"], "<h1>", "</h1>") == run.answer[0]
    for sentence in [*run.answer, plan._describe_allocation(), format_constraints(plan.constraints)]:
        assert sentence in header
    assert f"coupon_b {plan.rows['coupon_b']:,}" in header


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("full_run", "plans spend effects funnel responders predictions audit method"),
        ("policy_only", "plans effects audit method"),
    ],
)
def test_sections_come_in_order_and_only_if_they_have_content(pages, name, expected):
    assert re.findall(r'<section id="(\w+)"', pages[name]) == expected.split()
    assert re.findall(r'<li><a href="#(\w+)"', pages[name]) == expected.split()


def test_serious_findings_come_before_the_estimates_and_the_rest_in_the_audit(evaluations, render_report):
    evaluation = evaluations["policy_only"]
    leaks = [Finding("leak", f"Left out late{index}.", (f"late{index}",)) for index in range(6)]
    few_events = [Finding("few-events", f"Few reach stage {index}.") for index in range(4)]
    findings = [
        *leaks,
        Finding("unused", "Left out a constant."),
        Finding("imbalance", "Arms differ in age."),
        *few_events,
    ]
    page = render_report(replace(evaluation, audit=replace(evaluation.audit, findings=findings)))
    header, audit = (
        extract_section(page, "</h1>", '<dl class="tiles">'),
        extract_section(page, '<section id="audit">', "</section>"),
    )
    assert "Arms differ in age." in header
    assert "late0" not in header and "And 2 more." in header
    assert "Left out a constant." not in header
    assert all(finding.message in audit for finding in findings)


def test_the_method_says_what_was_assumed(evaluations, pages, render_report):
    evaluation = evaluations["full_run"]
    audit = replace(evaluation.audit, design=["Periods are strata."], assumptions=["Age is pre-treatment."])
    page = render_report(replace(evaluation, audit=audit))
    assert "Periods are strata. Age is pre-treatment." in extract_section(page, '<section id="method">', "</section>")
    assert "Age is pre-treatment." in extract_section(page, "<header>", "</header>")
    method = {name: extract_section(page, '<section id="method">', "</section>") for name, page in pages.items()}
    assert "(s-learner) was refitted on all rows" in method["full_run"]
    assert "refitted" not in method["policy_only"]


def test_arms_that_the_charts_omit_are_in_tables(evaluations, pages):
    evaluation = evaluations["many_arms"]
    text = extract_text(pages["many_arms"])
    best = evaluation.plan.best_single_arm
    for baseline in [best, *(single for single in evaluation.plan.single_arms if single.name != best.name)]:
        assert f"“{baseline.name}” alone {format_estimate(baseline.gain)}" in text
    for effect in evaluation.audit.effects:
        assert f"{effect.outcome} {effect.arm} {format_estimate(effect.effect, 100, ' points', sign=True)}" in text


def test_the_page_shows_no_nan_or_none(pages, case):
    assert not re.search(r"\b(nan|inf|None)\b", extract_text(pages[case]))
    assert not re.search(r"\bnan\b", pages[case])


def test_ids_are_unique_and_every_link_stays_in_the_page(pages, case):
    ids = re.findall(r' id="([^"]*)"', pages[case])
    targets = re.findall(r'href="([^"]*)"', pages[case]) + re.findall(r"url\(([^)]*)\)", pages[case])
    assert len(ids) == len(set(ids))
    assert set(targets) <= {"data:,", *(f"#{name}" for name in ids)}
    assert "content=\"default-src 'none';" in pages[case]


def test_the_page_is_the_same_whatever_matplotlibs_settings_and_does_not_change_them(results, pages, render_report):
    with matplotlib.rc_context({"font.size": 30, "axes.facecolor": "black", "svg.fonttype": "path"}):
        before = matplotlib.rcParams.copy()
        assert render_report(results["full_run"]) == pages["full_run"]
        assert dict.__eq__(matplotlib.rcParams, before)
