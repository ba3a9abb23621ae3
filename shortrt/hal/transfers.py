"""Where the pickles of release 1.0 look for the function that makes a Storage."""

from shortrt.hal.storage import restore as stored

__all__ = ["stored"]
