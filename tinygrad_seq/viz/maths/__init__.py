"""A recorded computation, written as mathematics. Nothing here knows a cell or a derivative.

transcriber   operations that run → expressions
blocks        (xW)[:, :n] → x W_i
derivation    the engine's backward pass over those expressions → more expressions
tidying       shorter expressions with the same values
lines         which of them get a line and a name
writing       text and LaTeX
"""
