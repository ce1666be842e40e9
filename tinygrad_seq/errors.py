"""The exceptions and warnings that several layers share."""


class CompileError(RuntimeError):
    """A step cannot be compiled. The message gives the line, the cause and the remedy."""


class NotCompiledWarning(UserWarning):
    """A scan ran as a plain Python loop: the same result, more slowly."""
