"""What can be done about a health signal. The job file and the journal share these names."""

from typing import Literal

Action = Literal["ignore", "restart", "reboot", "replace", "fail"]
