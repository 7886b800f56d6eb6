"""What NVIDIA's Xid and SXid codes call for.

Xids follow the immediate action in NVIDIA's catalogue, where resetting a GPU takes a reboot here.
SXids follow the Fabric Manager guide.
"""

import re

from regrow.core.common.actions import Action


def _codes(text: str) -> set[int]:
    spans = (word.partition("-") for word in text.split())
    return {code for low, _, high in spans for code in range(int(low), int(high or low) + 1)}


_XIDS: dict[Action, set[int]] = {
    "ignore": _codes("14 37 38 44 63 66 67 92 93 106-108 121 137 141 152 153 157 160-165"),
    # The catalogue ignores 43, as the application that it belongs to has already been ended.
    "restart": _codes("8 11 13 25 31 32 39-41 43 60 68-72 75-77 80 82-86 88 89 94 96-105")
    | _codes("126-135 139"),
    "reboot": _codes("46 48 62 79 95 109 110 119 120 136 140 143 151 155 156 158 159 171 172"),
    # A reset seldom fixes a failed remapping or NVLink for long, and AWS replaces such a node.
    "replace": _codes("54 64 74 142"),
    "fail": {78},
}
_NVLINK_5 = range(144, 151)
_SXIDS_THAT_NEED_A_RESET = {11004, 12028, 19084}
_NON_FATAL = re.compile(r"\bnon-?fatal\b", re.IGNORECASE)
_NEW_ACTION = re.compile(r"\bto 0x\w+ \(([^)]*)\)")

CLEARED = "xid_154_cleared"


def read_xid(code: int, text: str) -> tuple[str, Action | None]:
    """Return an Xid's cause and action. The action is None where the catalogue gives none."""
    cause = f"xid_{code}"
    if code == 45:  # the driver cleans up after any process that is killed
        return cause, "restart" if "caused by previous Xid" in text else "ignore"
    if code in _NVLINK_5 and _NON_FATAL.search(text):
        return f"{cause}_nonfatal", "ignore"
    if code in _NVLINK_5:
        return f"{cause}_fatal", "reboot"
    if code == 154 and (new := _NEW_ACTION.search(text)):
        if new[1] == "None":
            return CLEARED, "ignore"
        return cause, "restart" if new[1] == "Drain P2P" else "reboot"
    return cause, next((action for action, codes in _XIDS.items() if code in codes), None)


def read_sxid(code: int, text: str) -> tuple[str, Action]:
    """Return the cause and action of an NVSwitch error."""
    fatal = text.lstrip().startswith("Fatal") or code in _SXIDS_THAT_NEED_A_RESET
    return f"sxid_{code}", "reboot" if fatal else "ignore"
