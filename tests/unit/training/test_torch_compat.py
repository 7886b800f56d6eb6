"""Only `torch_compat` uses torch's private names, and a torch that lacks one is refused at once."""

import ast
import re
from pathlib import Path

from harness import ROOT
from regrow.training import torch_compat

PRIVATE = re.compile(r"_[A-Za-z]\w*|__create_chunk_list__")
COMPAT = Path(torch_compat.__file__).resolve()
# These adapters use their framework's private names, and only in releases that are known to work.
ADAPTERS = ("huggingface", "lightning")
OTHERS = [
    path
    for path in ROOT.glob("training/**/*.py")
    if path.resolve() != COMPAT and path.parent.name not in ADAPTERS
]
# Private names of Python and of other libraries, and pieces of public names.
NOT_OF_TORCH = {
    *("_current_frames", "_exit", "_getframe", "_asdict", "_fields", "_replace", "_inst"),
    *("_rand", "_core", "_no_split_modules", "_attn_implementation", "_implementation"),
    *("_lr", "_lrs", "_momentum", "_momentums", "_collective", "_IF_", "_abc"),
    *("_FabricDataLoader", "_FabricModule", "_FabricOptimizer", "_forward_module", "_strategy"),
    *("_dataloader", "_num_iter_calls", "_drop_last", "_ex_iterable"),
    "_initial_iter_for_state_dict",
}
# The code does without these, or looks them up where it can say that they are missing.
NOT_CHECKED_AT_THE_START = {
    "_metadata",
    "_distributed_c10d",
    "_fsdp_param_group",
    "_overlap_with_ddp",
}


def nodes_of(*paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def private_names(nodes, *, in_strings):
    """Those that are looked up on another object than `self`, or imported."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            names.add(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            modules = [getattr(node, "module", None) or "", *(one.name for one in node.names)]
            names.update(".".join(modules).split("."))
        elif in_strings and isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(node.value)
    return set(filter(PRIVATE.fullmatch, names))


def test_no_other_module_of_training_uses_a_private_name_of_torch():
    nodes = nodes_of(*OTHERS)
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    stores = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    own |= {node.attr for node in stores if re.fullmatch(r"self\._\w+", ast.unparse(node))}
    used = private_names(nodes, in_strings=True) - NOT_OF_TORCH
    assert used - own == set()
    # A name that Regrow has for something of its own must not hide torch's.
    assert used & private_names(nodes_of(COMPAT), in_strings=True) == set()


def test_every_private_name_that_it_uses_is_checked_at_the_start():
    lists = [
        *torch_compat._PRIVATE.values(),
        torch_compat._MODULE_ATTRIBUTES,
        torch_compat._LOADER_ATTRIBUTES,
        torch_compat.KEPT_ITERATOR,
        torch_compat.MODULE_HOOKS,
    ]
    checked = set(re.findall(r"\w+", str(lists)))
    used = private_names(nodes_of(COMPAT), in_strings=False)
    assert used - checked == NOT_CHECKED_AT_THE_START


def test_this_torch_has_them_all():
    assert torch_compat.require_for_training() is None
    assert torch_compat.require_for_sharding() is None
