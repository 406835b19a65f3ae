import pytest


def only_some(cases, every=2):
    """For `parametrize`: one case in `every` always runs, and the rest only with --thorough."""
    return [
        pytest.param(case, marks=[pytest.mark.thorough] * (number % every > 0)) for number, case in enumerate(cases)
    ]
