"""One condition gets one action, in whichever program's words. The lines are model-written."""

import pytest

from regrow.core.health import classify

TABLE = classify.SignalClassifier({}, timeout_seconds=1)
WORDINGS = {
    ("reboot", "gpu_lost"): [
        "monitor: could not read the clocks of device 3: GPU is lost",
        "pynvml.NVMLError_GpuIsLost",
        "query returned NVML_ERROR_RESET_REQUIRED",
        "a.py:1: UserWarning: device 2: GPU requires reset",
    ],
    ("reboot", "gpu_off_bus"): ["NVRM: check failed: status is [NV_ERR_GPU_IS_LOST]"],
    ("reboot", "gpu_needs_reset"): ["NVRM: GPU3 gave up on its firmware, GPU marked for reset"],
    ("reboot", "gsp_timeout"): ["NVRM: GPU1 logRpc: *** GSP Timeout ***"],
    ("reboot", "xid_79"): ["plugin: XidCriticalError: Xid=79 on Device=GPU-1", "XID error 79"],
    ("reboot", "cuda_ecc"): ["DriverError: launch gave CUDA_ERROR_ECC_UNCORRECTABLE"],
    ("reboot", "cuda_nvlink"): ["sync failed with cudaErrorNvlinkUncorrectable"],
    ("reboot", "fabric_manager_down"): ["cuda init returned (802): system not yet initialized"],
    ("reboot", "nvls_fabric_manager"): [
        "h:1:2 [0] transport/nvls.cc:9 NCCL WARN Cuda failure 401 'wrong state'",
        "NVLS bind: the operation cannot be performed in the present state",
    ],
    ("reboot", "nic_failed"): [
        "h:1:2 [0] NCCL WARN NET/IB : mlx5_2:1 async fatal event: local catastrophic error",
        "mlx5_core 0000:1a:00.0: poll_health:1:(pid 0): Fatal error 3 detected",
    ],
    ("reboot", "pcie_fatal"): ["pcieport 0000:00:01.0: AER: Uncorrectable (Fatal) error received"],
    ("reboot", "pcie_device_lost"): ["nvidia 0:1: Unable to change power state, is inaccessible"],
    ("reboot", "kernel_bug"): ["BUG: unable to handle page fault for address: 00ff"],
    ("replace", "fs_read_only"): [
        "Aborting journal on device md0-8.",
        "BTRFS info (device sdb state E): forced readonly",
    ],
    ("replace", "nvme_dead"): ["nvme nvme7: Device not ready; aborting reset, CSTS=0x3"],
    ("fail", "cuda_oom"): [
        "cuMemAlloc gave CUDA_ERROR_OUT_OF_MEMORY",
        "RuntimeError: Triton Error [CUDA]: out of memory",
        "NCCL WARN NVLS memory of size 8 : CUDA error 2 'out of memory'",
    ],
    ("fail", "cuda_setup"): ["RuntimeError: Error 804: forward compatibility was attempted"],
    ("fail", "shm_full"): ["h:1:2 [0] NCCL WARN Error: failed to extend /dev/shm/nccl-a to 9"],
    ("fail", "memlock_limit"): [
        "h:1:2 [0] NCCL WARN Call to ibv_create_qp failed: Cannot allocate memory",
        "h:1:2 [0] NCCL WARN NET/OFI Unable to register memory. Error: Cannot allocate memory",
    ],
    ("fail", "fs_not_writable"): ["OSError: [Errno 30] Read-only file system: '/data/out'"],
    ("restart", "storage_error"): [
        "ValueError: cannot open shard 7: Stale file handle",
        "PytorchStreamReader failed reading file: Input/output error",
        "cp: /fsx/a: Cannot send after transport endpoint shutdown",
        "An error occurred (SlowDown) when calling GetObject",
    ],
    ("restart", "gpu_unavailable"): [
        "setDevice: CUDA-capable device(s) is/are busy or unavailable"
    ],
    ("restart", "ib_queue_error"): [
        "NCCL WARN NET/IB : on QP 7: local work queue catastrophic error"
    ],
    ("restart", "nccl_error"): ["h:1:2 [0] NCCL WARN the communicator has had a fatal error"],
    ("restart", "io_error"): ["Buffer I/O error on dev sdc1, logical block 9"],
    ("ignore", "none"): [
        "| GPU  Name | Volatile Uncorr. ECC |",
        "uncorrectable ECC errors: 0",
        "XID error: 0",
        "Aborting journal on device loop3-8.",
        "h:1:2 [0] NCCL WARN NET/OFI initialization failed, so sockets are used",
        "h:1:2 [0] NCCL WARN NET/IB : Got async event : client reregistration",
        "NVLS is on, step 401",
    ],
}


@pytest.mark.parametrize(("verdict", "lines"), WORDINGS.items(), ids=[one[1] for one in WORDINGS])
def test_a_condition_is_found_in_any_wording(verdict, lines):
    for line in lines:
        assert classify.strongest(TABLE.read(line))[:2] == verdict, line
