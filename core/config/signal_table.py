"""The table of known lines in kernel logs and workers' output. The first rule that matches counts.

A rule matches the name that the driver, the library or the C library gives a condition, as text or
as a constant, since each program that reports it wraps that in its own words.
"""

import re
from typing import NamedTuple

from regrow.core.common.actions import Action

# Of several signals with one action, the one with the highest weight is reported. A secondary error
# is one that a fault on another rank usually causes.
VAGUE, SECONDARY, SPECIFIC = range(3)


class SignalRule(NamedTuple):
    """A log pattern, with the cause that it shows and the action that it calls for."""

    cause: str
    action: Action
    pattern: str
    weight: int = SPECIFIC
    sure: bool = True  # if not, the node may train on until a replacement is ready


_HARMLESS = [
    SignalRule("nccl_info", "ignore", r"NCCL INFO "),
    SignalRule("libfabric_probe", "ignore", r"libfabric:[\d:]+\w+:core:"),
    SignalRule("edac_corrected", "ignore", r"EDAC (?:\w+ )?MC\d+: \d+ CE "),
    SignalRule(
        "hardware_corrected", "ignore", r"Hardware Error\]: .{0,40}\b[Cc]orrect(?:ed|able)\b"
    ),
    SignalRule("pcie_corrected", "ignore", r"PCIe Bus Error: severity=Correct"),
    SignalRule("mlx5_slot_power", "ignore", r"Detected insufficient power on the PCIe slot"),
    SignalRule("mlx5_access_reg", "ignore", r"ACCESS_REG\(0x\w+\) op_mod"),
    SignalRule("lustre_restored", "ignore", r"Connection restored to "),
    # Both come from slow storage or a busy machine as often as from a broken one.
    SignalRule("hung_task", "ignore", r"blocked for more than \d+ seconds"),
    SignalRule("soft_lockup", "ignore", r"soft lockup - CPU"),
]

KERNEL = [
    SignalRule("gpu_off_bus", "reboot", r"NVRM: .{0,80}fallen off the bus"),
    SignalRule(
        "gpu_off_bus", "reboot", r"NVRM: .{0,200}(?:GPU lost from the bus|NV_ERR_GPU_IS_LOST)"
    ),
    SignalRule(
        "gpu_needs_reset", "reboot", r"NVRM: .{0,200}(?:marked for reset|NV_ERR_RESET_REQUIRED)"
    ),
    SignalRule("gsp_timeout", "reboot", r"NVRM: .{0,200}(?i:GSP (?:RPC )?timeout)", sure=False),
    SignalRule("pcie_device_lost", "reboot", r"change power state.{0,60}inaccessible", sure=False),
    SignalRule("gpu_init_failed", "reboot", r"RmInitAdapter failed", sure=False),
    SignalRule("pcie_fatal", "reboot", r"Uncorrect(?:ed|able) \(Fatal\)", sure=False),
    SignalRule("hard_lockup", "reboot", r"Watchdog detected hard LOCKUP", sure=False),
    SignalRule("kernel_panic", "reboot", r"Kernel panic - not syncing"),
    SignalRule("edac_uncorrected", "replace", r"EDAC (?:\w+ )?MC\d+: \d+ UE "),
    SignalRule("mce_uncorrected", "replace", r"Uncorrected hardware memory error"),
    SignalRule(
        "mce_uncorrected", "replace", r"Hardware Error\]: (?:Uncorrected|event severity: fatal)"
    ),
    SignalRule("mce_uncorrected", "replace", r"Hardware Error\]: CPU \d+: Machine Check Exception"),
    SignalRule("mce_uncorrected", "replace", r"due to hardware memory corruption"),
    SignalRule(
        "ib_module_hot", "replace", r"Port module event\[error\].{0,60}High Temperature", sure=False
    ),
    SignalRule(
        "fs_read_only",
        "replace",
        r"-fs \((?!loop)\S+\): Remounting filesystem read-only",
        sure=False,
    ),
    SignalRule(
        "fs_read_only", "replace", r"XFS \((?!loop)\S+\): (?!User).{0,160}Shutting down", sure=False
    ),
    SignalRule(
        "nvme_dead",
        "replace",
        r"nvme\d+: (?:Disabling device|Removing) after \w+ failure",
        sure=False,
    ),
    SignalRule("fs_read_only", "replace", r"has been shut down due to log error", sure=False),
    SignalRule("fs_read_only", "replace", r"Aborting journal on device (?!loop)", sure=False),
    SignalRule(
        "fs_read_only", "replace", r"\(device (?!loop).{0,40}\): forced readonly", sure=False
    ),
    SignalRule("nvme_dead", "replace", r"nvme\d+: Device not ready; aborting reset", sure=False),
    SignalRule(
        "disk_error", "replace", r"critical medium error, dev |Unrecovered read error", sure=False
    ),
    SignalRule("nic_failed", "reboot", r"device's health compromised", sure=False),
    SignalRule("nic_failed", "reboot", r"mlx5_core .{0,120}Fatal error \d+ detected", sure=False),
    SignalRule("kernel_bug", "reboot", r"BUG: unable to handle |kernel BUG at ", sure=False),
    SignalRule(
        "kernel_bug", "reboot", r"BUG: (?:unable to handle )?kernel NULL pointer", sure=False
    ),
    # The driver resets the controller, and says so if that fails.
    SignalRule("nvme_reset", "restart", r"nvme\d+: (?:controller is down|.{0,80}reset controller)"),
    SignalRule("io_error", "restart", r"I/O error(?:,| on) dev(?:ice)? (?!loop)"),
    SignalRule(
        "efa_resources", "restart", r"efa\S{0,20} .{0,60}Failed to (?:process comm|register mr)"
    ),
    SignalRule("nic_reset", "restart", r"NETDEV WATCHDOG: .{0,80}timed out"),
    SignalRule("lustre_evicted", "restart", r"This client was evicted by"),
    SignalRule("host_oom", "restart", r"ut of memory: Kill(?:ed)? process|invoked oom-killer"),
    SignalRule("nccl_segfault", "restart", r"segfault at .{0,120} in libnccl"),
    SignalRule("segfault", "restart", r"segfault at \w+ ip ", VAGUE),
]

_BAD_STATE = r"(?:(?:error|failure) 401\b|in the present state|ILLEGAL_STATE|IllegalState)"
_GPU = [
    SignalRule(
        "cuda_ecc", "reboot", r"uncorrectable ECC error encountered|cudaErrorECCUncorrectable"
    ),
    SignalRule("cuda_ecc", "reboot", r"CUDA_ERROR_ECC_UNCORRECTABLE|hipErrorECCNotCorrectable"),
    SignalRule("cuda_nvlink", "reboot", r"uncorrectable NVLink error"),
    SignalRule(
        "cuda_nvlink", "reboot", r"cudaErrorNvlinkUncorrectable|CUDA_ERROR_NVLINK_UNCORRECTABLE"
    ),
    SignalRule(
        "fabric_manager_down", "reboot", r"(?:802\)?|CUDA|[Cc]uda).{0,60}\bsystem not yet init"
    ),
    SignalRule(
        "fabric_manager_down", "reboot", r"cudaErrorSystemNotReady|CUDA_ERROR_SYSTEM_NOT_READY"
    ),
    # NCCL suggests turning NVLS off, but the multicast is refused by a fabric that is out of step.
    SignalRule(
        "nvls_fabric_manager", "reboot", rf"(?:NVLS|NVLink SHARP|nvls\.cc).{{0,160}}{_BAD_STATE}"
    ),
    # NVML's own words, which every program that uses it wraps in others.
    SignalRule(
        "gpu_lost", "reboot", r"GPU (?:is lost\b|requires (?:a )?reset|has fallen off the bus or)"
    ),
    SignalRule("gpu_lost", "reboot", r"NVML_?E(?i:rror_(?:GPU_?IS_?LOST|RESET_?REQUIRED))"),
    SignalRule("gpu_lost", "reboot", r"Unable to determine the device handle for (?:GPU|gpu)"),
    # The adapter's own failure. A queue's is a "local work queue catastrophic error".
    SignalRule("nic_failed", "reboot", r"local catastrophic error|IBV_EVENT_DEVICE_FATAL"),
    # torch reports some of the above as a warning. Nothing below counts in one.
    SignalRule("python_warning", "ignore", r"Warning: (?<=[a-z]Warning: )"),
    SignalRule(
        "handled", "ignore", r"etrying\b(?<!not retrying)(?<!Not retrying)|will retry|alling back"
    ),
    SignalRule("cuda_oom", "fail", r"(?:CUDA|HIP) (?:error: |failure \d+ ')?out of memory"),
    SignalRule(
        "cuda_oom", "fail", r"Cuda failure (?:\d+ )?'out of memory'|CUBLAS_STATUS_ALLOC_FAILED"
    ),
    SignalRule("cuda_oom", "fail", r"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"),
    SignalRule("cuda_oom", "fail", r"(?:CUDA|Cuda|cuda).{0,40}(?:\d|\]|\))\W{1,4}out of memory"),
    SignalRule("cuda_oom", "fail", r"CUDNN_STATUS_\w*ALLOC\w*_FAILED|Failed to CUDA calloc"),
    SignalRule(
        "cuda_assert", "fail", r"device-side assert triggered|CUDA_ERROR_ASSERT|cudaErrorAssert"
    ),
    SignalRule(
        "cuda_setup", "fail", r"unsupported display driver|forward compatibility was attempted"
    ),
    SignalRule(
        "cuda_setup", "fail", r"Found no NVIDIA driver|compiled with an unsupported toolchain"
    ),
    SignalRule("cuda_setup", "fail", r"Driver/library version mismatch"),
    SignalRule("cuda_setup", "fail", r"no kernel image is available|invalid device ordinal"),
    SignalRule(
        "cuda_setup", "fail", r"driver version is insufficient|driver on your system is too old"
    ),
    SignalRule(
        "cuda_illegal_access", "restart", r"an illegal (?:memory access|instruction) was encount"
    ),
    SignalRule("gpu_unavailable", "restart", r"busy or unavailable|Failed to initialize NVML"),
    SignalRule("cuda_error", "restart", r"CUDA error: |cuDNN error: |Cuda failure ", SECONDARY),
    SignalRule(
        "cuda_error", "restart", r"CUDA_ERROR_[A-Z]|cudaError[A-Z]|unspecified launch fail", VAGUE
    ),
]

# Others of its warnings only say that it has chosen another transport.
_NCCL_GIVES_UP = r"(?:fatal error|Error while|Failed to exec|Unable to reg|endpoint .{0,60}failed)"
_RDMA = r"(?:ibv_(?:reg|create)_|Unable to register (?:memory|MR)|Libfabric error)"
_COLLECTIVES = [
    SignalRule("nccl_duplicate_gpu", "fail", r"Duplicate GPU detected"),
    SignalRule("nccl_invalid_usage", "fail", r"ncclInvalid(?:Usage|Argument)", VAGUE),
    SignalRule(
        "nccl_invalid_usage", "fail", r"NCCL error in: \S+ invalid (?:usage|argument)", VAGUE
    ),
    SignalRule("shm_full", "fail", r"out of shared memory|insufficient shared memory"),
    SignalRule("shm_full", "fail", r"/(?:dev/shm/|torch_)\S{0,80} .{0,80}No space left on device"),
    SignalRule("shm_full", "fail", r"failed to extend /dev/shm/"),
    SignalRule("shm_full", "fail", r"while creating shared memory segment"),
    # `ulimit -l` is too low, on every node alike.
    SignalRule("memlock_limit", "fail", rf"{_RDMA}.{{0,160}}Cannot allocate memory"),
    SignalRule(
        "ib_port_error", "restart", r"NET/IB ?: .{0,40}Got (?:non-fatal )?async .{0,60}port error"
    ),
    SignalRule(
        "ib_queue_error", "restart", r"async fatal event|work queue (?:catastrophic )?error"
    ),
    SignalRule("port_in_use", "restart", r"EADDRINUSE|ddress already in use"),
    SignalRule(
        "nccl_timeout", "restart", r"Watchdog caught collective operation timeout", SECONDARY
    ),
    SignalRule("nccl_timeout", "restart", r"ProcessGroupNCCL's watchdog got stuck", SECONDARY),
    SignalRule("nccl_remote", "restart", r"ncclRemoteError|remote process exited", SECONDARY),
    SignalRule("nccl_remote", "restart", r"Connection closed by remote peer", SECONDARY),
    SignalRule("nccl_remote", "restart", r"NET/IB ?: Got completion ", SECONDARY),
    SignalRule("efa_peer_error", "restart", r"efa_rdm_\w+_handle_error", SECONDARY),
    SignalRule("ofi_peer_error", "restart", r"NET/OFI Request \w+ completed with error", SECONDARY),
    SignalRule("gloo_timeout", "restart", r"gloo/transport\S+ Timed out", SECONDARY),
    SignalRule("gloo_peer_lost", "restart", r"gloo/transport|connectFullMesh failed", SECONDARY),
    SignalRule(
        "store_lost", "restart", r"Dist(?:Network|Store)Error|Rendezvous\w+Error", SECONDARY
    ),
    SignalRule(
        "nccl_error", "restart", r"NCCL error|nccl(?:Internal|System|UnhandledCuda)Error", VAGUE
    ),
    SignalRule("nccl_error", "restart", r"NCCL communicator was aborted", VAGUE),
    SignalRule("nccl_error", "restart", r"NCCL (?:failure|operations have failed)", VAGUE),
    SignalRule("nccl_error", "restart", rf"NCCL WARN .{{0,120}}{_NCCL_GIVES_UP}", VAGUE),
    SignalRule("efa_error", "restart", r"EFA (?:internal error|provider has encountered)", VAGUE),
]

_BUGS = "Assertion|Attribute|Index|Key|Name|NotImplemented|Type|UnboundLocal|Value|ZeroDivision"
_SCRIPT = [
    SignalRule(
        "loader_killed", "restart", r"DataLoader worker \(pid.{0,80}(?:is killed|exited unexp)"
    ),
    SignalRule("sigkill", "restart", r"exitcode ?: -9\b|Signal 9 \(SIGKILL\)"),
    SignalRule("disk_full", "fail", r"No space left on device|Disk quota exceeded"),
    SignalRule("fs_not_writable", "fail", r"Read-only file system"),
    # Whatever was being read or written, a network file system or a store may well come back.
    SignalRule(
        "storage_error", "restart", r"Stale (?:NFS )?file handle|Input/output error|Remote I/O e"
    ),
    SignalRule("storage_error", "restart", r"ransport endpoint (?:is not connected|shutdown)"),
    SignalRule(
        "storage_error", "restart", r"\(SlowDown\)|503:? Slow ?Down|reduce your request rate"
    ),
    SignalRule("checkpoint_write_failed", "fail", r"PytorchStreamWriter failed"),
    SignalRule(
        "checkpoint_corrupt", "fail", r"PytorchStreamReader failed|while deserializing header"
    ),
    SignalRule("checkpoint_corrupt", "fail", r"UnpicklingError: |EOFError: Ran out of input"),
    SignalRule("checkpoint_misfit", "fail", r"Error\(s\) in loading state_dict"),
    SignalRule("python_import", "fail", r"ImportError: |ModuleNotFoundError: "),
    SignalRule("python_syntax", "fail", r"SyntaxError: |IndentationError: "),
    SignalRule(
        "shape_mismatch", "fail", r"shapes cannot be multiplied|is invalid for input of size"
    ),
    SignalRule(
        "shape_mismatch", "fail", r"must match the size of tensor|Sizes of tensors must match"
    ),
    SignalRule("torch_misuse", "fail", r"Expected all tensors to be on the same device"),
    SignalRule("torch_misuse", "fail", r"Expected to have finished reduction|expected scalar type"),
    SignalRule("missing_file", "fail", r"FileNotFoundError: |PermissionError: "),
    SignalRule(
        "network_error", "restart", r"Connection\w*Error|Timeout\w*Error|BrokenPipeError", VAGUE
    ),
    SignalRule("script_error", "fail", rf"\b(?:{_BUGS})Error(?:: |$)", VAGUE),
    SignalRule(
        "worker_crashed", "restart", r"Segmentation fault|Bus error|ChildFailedError", VAGUE
    ),
    SignalRule("worker_crashed", "restart", r"failed \(exitcode: |terminate called ", VAGUE),
    SignalRule("exception", "restart", r"Error: (?<=[A-Za-z]Error: )(?![\d.]+(?:$|[ ,]))", VAGUE),
    SignalRule("exception", "restart", r"Exception: ", VAGUE),
]

RULES = [*_HARMLESS, *KERNEL, *_GPU, *_COLLECTIVES, *_SCRIPT]
# No application can bring these about.
ONLY_HARDWARE = {
    *("xid_48", "xid_64", "xid_74", "xid_79", "xid_95", "xid_140"),
    *("gpu_off_bus", "edac_uncorrected", "mce_uncorrected"),
}

# The actions for the causes that are found in NVML's readings.
NVML: dict[str, Action] = {
    "gpu_missing": "reboot",
    "ecc_uncorrected": "restart",
    "remap_pending": "reboot",
    "remap_failed": "replace",
    "nvlink_down": "reboot",
    "gpu_hot": "replace",
}


def is_cause(name: str) -> bool:
    """Return whether Regrow knows a cause by this name."""
    numbered = re.fullmatch(r"s?xid_[1-9]\d*|xid_(14[4-9]|150)_(non)?fatal", name)
    return bool(numbered) or name in NVML or any(row.cause == name for row in RULES)
