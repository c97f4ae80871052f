"""JUnit XML, as CI systems read it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from drydock.db.redaction import redact

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    failure: str = ""
    """Its first line is the headline."""
    skipped: str = ""
    output: str = ""
    seconds: float = 0.0


def write_junit(path: Path, suite_name: str, cases: Sequence[Case]) -> None:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=_clean(suite_name), tests=str(len(cases)), errors="0")
    suite.set("failures", str(sum(bool(case.failure) for case in cases)))
    suite.set("skipped", str(sum(bool(case.skipped) for case in cases)))
    for case in cases:
        element = ElementTree.SubElement(
            suite, "testcase", classname=_clean(case.group), name=_clean(case.name), time=f"{case.seconds:.3f}"
        )
        if failure := _clean(case.failure):
            ElementTree.SubElement(element, "failure", message=failure.partition("\n")[0]).text = failure
        if case.skipped:
            ElementTree.SubElement(element, "skipped", message=_clean(case.skipped))
        if case.output:
            ElementTree.SubElement(element, "system-out").text = _clean(case.output)
    ElementTree.indent(root)
    path.parent.mkdir(parents=True, exist_ok=True)
    ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


def _clean(text: str) -> str:
    return _NOT_IN_XML.sub("\ufffd", redact(text))
