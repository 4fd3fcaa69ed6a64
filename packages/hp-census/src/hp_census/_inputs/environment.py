"""The environment variables of a job, which its script or its YAML gives."""

import fnmatch
import re

from hp_census._inputs.parsing import items

# None of these changes a tensor. Those of the allocator and of the task queue change only what is kept in reserve.
HARMLESS = (
    *("*_alloc_conf", "multi_stream_memory_reuse", "task_queue_enable", "combined_enable", "cpu_affinity_conf"),
    *("master_*", "node_rank", "rdzv_*", "max_restarts", "force_torchrun", "*_num_threads", "tokenizers_parallelism"),
    *(
        "*path",
        "*_dir",
        "*tmpdir",
        "*home",
        "*_cache",
        "*_root",
        "ld_preload",
        "python*",
        "lang",
        "lc_*",
        "tz",
        "*_proxy",
    ),
    *(
        "*_key",
        "*_token",
        "*secret*",
        "*passw*",
        "*credential*",
        "*_key_id",
        "wandb_*",
        "swanlab_*",
        "mlflow_*",
        "tensorboard_*",
    ),
    *("hf_*", "use_hf*", "use_*_hub", "modelscope_*", "*_offline", "disable_version_check", "allow_extra_*"),
    *("*log_level", "*logging_level", "*_verbosity", "*debug*", "*slog*", "hydra_full_error", "*_launch_blocking"),
    *("*timeout*", "*_ifname", "*_port_range", "*_async_error_handling", "*_avoid_record_streams", "gloo_*", "ray_*"),
    *(
        "nccl_nvls_*",
        "nccl_ib_*",
        "nccl_p2p_*",
        "nccl_net*",
        "nccl_shm_*",
        "hccl_if_*",
        "hccl_whitelist_*",
        "hccl_intra_*",
    ),
    *("hccl_op_*", "hccl_rdma_*", "hccl_deterministic", "cuda_device_max_connections", "cuda_device_order"),
    "hp_census",  # The census reads this one itself.
    "vllm_*",  # An engine keeps within its share of the device, however it is set up.
)


def is_harmless(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name.lower(), pattern) for pattern in HARMLESS)


def is_device_list(name: str) -> bool:
    return name.lower().endswith("visible_devices")


def is_for_launcher(name: str) -> bool:
    return name in ("NPROC_PER_NODE", "NNODES") or is_device_list(name)


def is_for_trainer(name: str) -> bool:
    """Whether a trainer or its libraries read a variable of this name, even if the script has its own use for it."""
    read = r"\w*(PIXELS|_TOKEN_NUM|FRAMES|BUFFSIZE)|MAX_NUM|USE_(MCA|V1|KT|MEGATRON_BRIDGE)|"
    read += r"(HP|SWIFT|CELOSS|FSDP|ACCELERATE|DEEPSPEED|PET)_\w+"
    return is_for_launcher(name) or re.fullmatch(read, name) is not None


def count_devices(visible: object) -> int:
    """A list such as `0,1,2,3`. Ascend's container runtime takes ranges too, as in `0-3`."""
    ranges = (re.fullmatch(r"(\d{1,4})-(\d{1,4})", item) for item in items(visible))
    return sum(int(ends[2]) - int(ends[1]) + 1 if ends else 1 for ends in ranges)
