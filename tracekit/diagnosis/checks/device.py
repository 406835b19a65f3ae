"""Whether the device was kept busy."""

from tracekit.diagnosis.checks.inquiry import Inquiry
from tracekit.diagnosis.device_use import device_use
from tracekit.diagnosis.facts import Answer, Fact, paragraph


def check(inquiry: Inquiry) -> Answer:
    use = device_use(inquiry.db)
    if use is None:
        return Answer("cannot_tell", Fact("No decode-only step records its time on the device."))
    return Answer("found" if use.starved_advice else "clear", paragraph(use.summary, use.starved_advice))
