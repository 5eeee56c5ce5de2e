"""Takes a case through reference, kernel and gates, in this process."""

import fuzzkern.backends  # noqa: F401 (importing it registers the backends)
