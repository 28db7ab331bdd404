"""Content hashes of tokens that live in a torch tensor. Importing this package does not import torch."""

from kvconductor.offload.devices import DeviceError, block_hashes, npu_device
from kvconductor.offload.host import HostHasher, device_hashes, is_tensor, to_host

__all__ = ["DeviceError", "HostHasher", "block_hashes", "device_hashes", "is_tensor", "npu_device", "to_host"]
