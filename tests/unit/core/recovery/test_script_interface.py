"""What a script's source suggests about how it attaches to Regrow."""

import ast

import pytest

from regrow.core.recovery import script_interface


@pytest.mark.parametrize(
    ("source", "protect", "trainer", "manages"),
    [
        ("from transformers import Trainer as T", False, True, False),
        ("def f():\n import trl\n trl.SFTTrainer()", False, True, False),
        ("import lightning.pytorch as pl\npl.Trainer()", False, True, False),
        ("from lightning.pytorch.cli import LightningCLI", False, True, False),
        ("from transformers import AutoModel\nclass Trainer: ...\nTrainer()", False, False, False),
        ("import regrow as r\nr.protect()", True, False, True),
        ("from regrow import *\nprotect()", True, False, True),
        ("import regrow, mmap\nregrow.long_section()\nmmap.protect()", False, False, False),
        ("from regrow import storage_writer", False, False, True),
    ],
)
def test_how_a_script_seems_to_attach(source, protect, trainer, manages):
    trees = [ast.parse(source)]
    assert script_interface.looks_protected(trees, frameworks=False) == protect
    assert script_interface.looks_protected(trees, frameworks=True) == (protect or trainer)
    assert script_interface.manages_state(trees) == manages
