"""Our own Ascend C kernels: what they share on the device, and how they are built, loaded and launched."""
