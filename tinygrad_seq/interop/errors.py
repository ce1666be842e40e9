"""The exception of `to_onnx`."""


class ExportError(RuntimeError):
    """A module cannot be exported faithfully. The message gives the cause and the user's line."""
