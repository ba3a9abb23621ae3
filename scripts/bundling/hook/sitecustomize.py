"""Python imports this at the start of every process that has its folder on PYTHONPATH: of each test's children too."""

import os
import sys

if not sys.flags.safe_path:  # which the compiler's process has
    from bundling.requests import record_into

    record_into(os.environ["SHORTRT_BUNDLE_REQUESTS"])
