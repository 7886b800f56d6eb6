"""The table of known lines in kernel logs and workers' output. The first rule that matches counts.

A rule matches the name that the driver, the library or the C library gives a condition, as text or
as a constant, since each program that reports it wraps that in its own words.
"""

import re
from typing import NamedTuple

from regrow.core.actions import Action

# Of several signals with one action, the one with the highest weight is reported. A secondary error
# is one that a fault on another rank usually causes.
VAGUE, SECONDARY, TELLING = range(3)


class Row(NamedTuple):
    """A log pattern, with the cause that it shows and the action that it calls for."""

    cause: str
    action: Action
    pattern: str
    weight: int = TELLING
    sure: bool = True  # if not, the node may train on until a replacement is ready


_HARMLESS = [
    Row("nccl_info", "ignore", r"NCCL INFO "),
    Row("libfabric_probe", "ignore", r"libfabric:[\d:]+\w+:core:"),
    Row("edac_corrected", "ignore", r"EDAC (?:\w+ )?MC\d+: \d+ CE "),
    Row("hardware_corrected", "ignore", r"Hardware Error\]: .{0,40}\b[Cc]orrect(?:ed|able)\b"),
    Row("pcie_corrected", "ignore", r"PCIe Bus Error: severity=Correct"),
    Row("mlx5_slot_power", "ignore", r"Detected insufficient power on the PCIe slot"),
    Row("mlx5_access_reg", "ignore", r"ACCESS_REG\(0x\w+\) op_mod"),
    Row("lustre_restored", "ignore", r"Connection restored to "),
    # Both come from slow storage or a busy machine as often as from a broken one.
    Row("hung_task", "ignore", r"blocked for more than \d+ seconds"),
    Row("soft_lockup", "ignore", r"soft lockup - CPU"),
]

KERNEL = [
    Row("gpu_off_bus", "reboot", r"NVRM: .{0,80}fallen off the bus"),
    Row("gpu_off_bus", "reboot", r"NVRM: .{0,200}(?:GPU lost from the bus|NV_ERR_GPU_IS_LOST)"),
    Row("gpu_needs_reset", "reboot", r"NVRM: .{0,200}(?:marked for reset|NV_ERR_RESET_REQUIRED)"),
    Row("gsp_timeout", "reboot", r"NVRM: .{0,200}(?i:GSP (?:RPC )?timeout)", sure=False),
    Row("pcie_device_lost", "reboot", r"change power state.{0,60}inaccessible", sure=False),
    Row("gpu_init_failed", "reboot", r"RmInitAdapter failed", sure=False),
    Row("pcie_fatal", "reboot", r"Uncorrect(?:ed|able) \(Fatal\)", sure=False),
    Row("hard_lockup", "reboot", r"Watchdog detected hard LOCKUP", sure=False),
    Row("kernel_panic", "reboot", r"Kernel panic - not syncing"),
    Row("edac_uncorrected", "replace", r"EDAC (?:\w+ )?MC\d+: \d+ UE "),
    Row("mce_uncorrected", "replace", r"Uncorrected hardware memory error"),
    Row("mce_uncorrected", "replace", r"Hardware Error\]: (?:Uncorrected|event severity: fatal)"),
    Row("mce_uncorrected", "replace", r"Hardware Error\]: CPU \d+: Machine Check Exception"),
    Row("mce_uncorrected", "replace", r"due to hardware memory corruption"),
    Row(
        "ib_module_hot", "replace", r"Port module event\[error\].{0,60}High Temperature", sure=False
    ),
    Row(
        "fs_read_only",
        "replace",
        r"-fs \((?!loop)\S+\): Remounting filesystem read-only",
        sure=False,
    ),
    Row(
        "fs_read_only", "replace", r"XFS \((?!loop)\S+\): (?!User).{0,160}Shutting down", sure=False
    ),
    Row(
        "nvme_dead",
        "replace",
        r"nvme\d+: (?:Disabling device|Removing) after \w+ failure",
        sure=False,
    ),
    Row("fs_read_only", "replace", r"has been shut down due to log error", sure=False),
    Row("fs_read_only", "replace", r"Aborting journal on device (?!loop)", sure=False),
    Row("fs_read_only", "replace", r"\(device (?!loop).{0,40}\): forced readonly", sure=False),
    Row("nvme_dead", "replace", r"nvme\d+: Device not ready; aborting reset", sure=False),
    Row("disk_error", "replace", r"critical medium error, dev |Unrecovered read error", sure=False),
    Row("nic_failed", "reboot", r"device's health compromised", sure=False),
    Row("nic_failed", "reboot", r"mlx5_core .{0,120}Fatal error \d+ detected", sure=False),
    Row("kernel_bug", "reboot", r"BUG: unable to handle |kernel BUG at ", sure=False),
    Row("kernel_bug", "reboot", r"BUG: (?:unable to handle )?kernel NULL pointer", sure=False),
    # The driver resets the controller, and says so if that fails.
    Row("nvme_reset", "restart", r"nvme\d+: (?:controller is down|.{0,80}reset controller)"),
    Row("io_error", "restart", r"I/O error(?:,| on) dev(?:ice)? (?!loop)"),
    Row("efa_resources", "restart", r"efa\S{0,20} .{0,60}Failed to (?:process comm|register mr)"),
    Row("nic_reset", "restart", r"NETDEV WATCHDOG: .{0,80}timed out"),
    Row("lustre_evicted", "restart", r"This client was evicted by"),
    Row("host_oom", "restart", r"ut of memory: Kill(?:ed)? process|invoked oom-killer"),
    Row("nccl_segfault", "restart", r"segfault at .{0,120} in libnccl"),
    Row("segfault", "restart", r"segfault at \w+ ip ", VAGUE),
]

_BAD_STATE = r"(?:(?:error|failure) 401\b|in the present state|ILLEGAL_STATE|IllegalState)"
_GPU = [
    Row("cuda_ecc", "reboot", r"uncorrectable ECC error encountered|cudaErrorECCUncorrectable"),
    Row("cuda_ecc", "reboot", r"CUDA_ERROR_ECC_UNCORRECTABLE|hipErrorECCNotCorrectable"),
    Row("cuda_nvlink", "reboot", r"uncorrectable NVLink error"),
    Row("cuda_nvlink", "reboot", r"cudaErrorNvlinkUncorrectable|CUDA_ERROR_NVLINK_UNCORRECTABLE"),
    Row("fabric_manager_down", "reboot", r"(?:802\)?|CUDA|[Cc]uda).{0,60}\bsystem not yet init"),
    Row("fabric_manager_down", "reboot", r"cudaErrorSystemNotReady|CUDA_ERROR_SYSTEM_NOT_READY"),
    # NCCL suggests turning NVLS off, but the multicast is refused by a fabric that is out of step.
    Row("nvls_fabric_manager", "reboot", rf"(?:NVLS|NVLink SHARP|nvls\.cc).{{0,160}}{_BAD_STATE}"),
    # NVML's own words, which every program that uses it wraps in others.
    Row("gpu_lost", "reboot", r"GPU (?:is lost\b|requires (?:a )?reset|has fallen off the bus or)"),
    Row("gpu_lost", "reboot", r"NVML_?E(?i:rror_(?:GPU_?IS_?LOST|RESET_?REQUIRED))"),
    Row("gpu_lost", "reboot", r"Unable to determine the device handle for (?:GPU|gpu)"),
    # The adapter's own failure. A queue's is a "local work queue catastrophic error".
    Row("nic_failed", "reboot", r"local catastrophic error|IBV_EVENT_DEVICE_FATAL"),
    # torch reports some of the above as a warning. Nothing below counts in one.
    Row("python_warning", "ignore", r"Warning: (?<=[a-z]Warning: )"),
    Row("handled", "ignore", r"etrying\b(?<!not retrying)(?<!Not retrying)|will retry|alling back"),
    Row("cuda_oom", "fail", r"(?:CUDA|HIP) (?:error: |failure \d+ ')?out of memory"),
    Row("cuda_oom", "fail", r"Cuda failure (?:\d+ )?'out of memory'|CUBLAS_STATUS_ALLOC_FAILED"),
    Row("cuda_oom", "fail", r"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"),
    Row("cuda_oom", "fail", r"(?:CUDA|Cuda|cuda).{0,40}(?:\d|\]|\))\W{1,4}out of memory"),
    Row("cuda_oom", "fail", r"CUDNN_STATUS_\w*ALLOC\w*_FAILED|Failed to CUDA calloc"),
    Row("cuda_assert", "fail", r"device-side assert triggered|CUDA_ERROR_ASSERT|cudaErrorAssert"),
    Row("cuda_setup", "fail", r"unsupported display driver|forward compatibility was attempted"),
    Row("cuda_setup", "fail", r"Found no NVIDIA driver|compiled with an unsupported toolchain"),
    Row("cuda_setup", "fail", r"Driver/library version mismatch"),
    Row("cuda_setup", "fail", r"no kernel image is available|invalid device ordinal"),
    Row("cuda_setup", "fail", r"driver version is insufficient|driver on your system is too old"),
    Row("cuda_illegal_access", "restart", r"an illegal (?:memory access|instruction) was encount"),
    Row("gpu_unavailable", "restart", r"busy or unavailable|Failed to initialize NVML"),
    Row("cuda_error", "restart", r"CUDA error: |cuDNN error: |Cuda failure ", SECONDARY),
    Row("cuda_error", "restart", r"CUDA_ERROR_[A-Z]|cudaError[A-Z]|unspecified launch fail", VAGUE),
]

# Others of its warnings only say that it has chosen another transport.
_NCCL_GIVES_UP = r"(?:fatal error|Error while|Failed to exec|Unable to reg|endpoint .{0,60}failed)"
_RDMA = r"(?:ibv_(?:reg|create)_|Unable to register (?:memory|MR)|Libfabric error)"
_COLLECTIVES = [
    Row("nccl_duplicate_gpu", "fail", r"Duplicate GPU detected"),
    Row("nccl_invalid_usage", "fail", r"ncclInvalid(?:Usage|Argument)", VAGUE),
    Row("nccl_invalid_usage", "fail", r"NCCL error in: \S+ invalid (?:usage|argument)", VAGUE),
    Row("shm_full", "fail", r"out of shared memory|insufficient shared memory"),
    Row("shm_full", "fail", r"/(?:dev/shm/|torch_)\S{0,80} .{0,80}No space left on device"),
    Row("shm_full", "fail", r"failed to extend /dev/shm/"),
    Row("shm_full", "fail", r"while creating shared memory segment"),
    # `ulimit -l` is too low, on every node alike.
    Row("memlock_limit", "fail", rf"{_RDMA}.{{0,160}}Cannot allocate memory"),
    Row("ib_port_error", "restart", r"NET/IB ?: .{0,40}Got (?:non-fatal )?async .{0,60}port error"),
    Row("ib_queue_error", "restart", r"async fatal event|work queue (?:catastrophic )?error"),
    Row("port_in_use", "restart", r"EADDRINUSE|ddress already in use"),
    Row("nccl_timeout", "restart", r"Watchdog caught collective operation timeout", SECONDARY),
    Row("nccl_timeout", "restart", r"ProcessGroupNCCL's watchdog got stuck", SECONDARY),
    Row("nccl_remote", "restart", r"ncclRemoteError|remote process exited", SECONDARY),
    Row("nccl_remote", "restart", r"Connection closed by remote peer", SECONDARY),
    Row("nccl_remote", "restart", r"NET/IB ?: Got completion ", SECONDARY),
    Row("efa_peer_error", "restart", r"efa_rdm_\w+_handle_error", SECONDARY),
    Row("ofi_peer_error", "restart", r"NET/OFI Request \w+ completed with error", SECONDARY),
    Row("gloo_timeout", "restart", r"gloo/transport\S+ Timed out", SECONDARY),
    Row("gloo_peer_lost", "restart", r"gloo/transport|connectFullMesh failed", SECONDARY),
    Row("store_lost", "restart", r"Dist(?:Network|Store)Error|Rendezvous\w+Error", SECONDARY),
    Row("nccl_error", "restart", r"NCCL error|nccl(?:Internal|System|UnhandledCuda)Error", VAGUE),
    Row("nccl_error", "restart", r"NCCL communicator was aborted", VAGUE),
    Row("nccl_error", "restart", r"NCCL (?:failure|operations have failed)", VAGUE),
    Row("nccl_error", "restart", rf"NCCL WARN .{{0,120}}{_NCCL_GIVES_UP}", VAGUE),
    Row("efa_error", "restart", r"EFA (?:internal error|provider has encountered)", VAGUE),
]

_BUGS = "Assertion|Attribute|Index|Key|Name|NotImplemented|Type|UnboundLocal|Value|ZeroDivision"
_SCRIPT = [
    Row("loader_killed", "restart", r"DataLoader worker \(pid.{0,80}(?:is killed|exited unexp)"),
    Row("sigkill", "restart", r"exitcode ?: -9\b|Signal 9 \(SIGKILL\)"),
    Row("disk_full", "fail", r"No space left on device|Disk quota exceeded"),
    Row("fs_not_writable", "fail", r"Read-only file system"),
    # Whatever was being read or written, a network file system or a store may well come back.
    Row("storage_error", "restart", r"Stale (?:NFS )?file handle|Input/output error|Remote I/O e"),
    Row("storage_error", "restart", r"ransport endpoint (?:is not connected|shutdown)"),
    Row("storage_error", "restart", r"\(SlowDown\)|503:? Slow ?Down|reduce your request rate"),
    Row("checkpoint_write_failed", "fail", r"PytorchStreamWriter failed"),
    Row("checkpoint_corrupt", "fail", r"PytorchStreamReader failed|while deserializing header"),
    Row("checkpoint_corrupt", "fail", r"UnpicklingError: |EOFError: Ran out of input"),
    Row("checkpoint_misfit", "fail", r"Error\(s\) in loading state_dict"),
    Row("python_import", "fail", r"ImportError: |ModuleNotFoundError: "),
    Row("python_syntax", "fail", r"SyntaxError: |IndentationError: "),
    Row("shape_mismatch", "fail", r"shapes cannot be multiplied|is invalid for input of size"),
    Row("shape_mismatch", "fail", r"must match the size of tensor|Sizes of tensors must match"),
    Row("torch_misuse", "fail", r"Expected all tensors to be on the same device"),
    Row("torch_misuse", "fail", r"Expected to have finished reduction|expected scalar type"),
    Row("missing_file", "fail", r"FileNotFoundError: |PermissionError: "),
    Row("network_error", "restart", r"Connection\w*Error|Timeout\w*Error|BrokenPipeError", VAGUE),
    Row("script_error", "fail", rf"\b(?:{_BUGS})Error(?:: |$)", VAGUE),
    Row("worker_crashed", "restart", r"Segmentation fault|Bus error|ChildFailedError", VAGUE),
    Row("worker_crashed", "restart", r"failed \(exitcode: |terminate called ", VAGUE),
    Row("exception", "restart", r"Error: (?<=[A-Za-z]Error: )(?![\d.]+(?:$|[ ,]))", VAGUE),
    Row("exception", "restart", r"Exception: ", VAGUE),
]

ROWS = [*_HARMLESS, *KERNEL, *_GPU, *_COLLECTIVES, *_SCRIPT]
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
    return bool(numbered) or name in NVML or any(row.cause == name for row in ROWS)
