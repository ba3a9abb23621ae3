"""How a front end or IREE says that it cannot go on."""

from shortrt.errors import CompileError


class RecipeFailed(CompileError):
    """The compiler gave up on a well-formed source, so another recipe may do better."""
