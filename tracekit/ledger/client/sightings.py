"""What one client saw of its requests, as arrays."""

from typing import NamedTuple

from tracekit.model.step_cost import Floats


class Sightings(NamedTuple):
    """One entry for each request that got a token, in order of `first_ns`. Times count from the run's origin."""

    request_nos: Floats
    sent_ns: Floats
    admitted_ns: Floats
    """When its prompt began, if the server said so. Otherwise its first token."""
    first_ns: Floats
    second_ns: Floats
    """The next arrival after its first. NaN if there was none, or it was not recorded."""
    left_ns: Floats
    """Its last token, or when it broke off."""
    fresh_tokens: Floats
    """Of its prompt, those not known to be cached. NaN if its length is not known."""
    all_tokens: Floats
