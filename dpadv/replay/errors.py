"""What can go wrong with a recording."""


class ReplayWarning(UserWarning):
    """A step cannot be recorded, so it runs in the ordinary way: with the same result, more slowly."""


class ReplayMismatch(RuntimeError):
    """A recording gave other values than ordinary PyTorch on made-up inputs, and was not used."""


class Unrecordable(BaseException):
    """Says why a replay could go wrong. Not an Exception, so that neither the model nor the engine can swallow it."""
