"""Errors whose message is written for the user: one line that names the cause."""


class EngineError(Exception):
    """A setting, model or request that the engine cannot work with."""


class ModelUnavailable(EngineError):
    """The model is neither on this machine nor to be had from the hub."""


class RequestRefused(EngineError):
    """The request could never be served with this model and these settings."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
